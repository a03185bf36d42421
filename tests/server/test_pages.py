import pytest
from PIL import Image
from serving import serving
from support import chequered, encoded, photo, tinted, write_images

KNOWN, STRANGE = encoded(tinted(1, seed=3)[0][0]), encoded(chequered(1)[0])


@pytest.fixture
def url(model):
    with serving(model) as client:
        yield str(client.base_url)


def choose(page, files):
    chosen = [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
    page.set_input_files("input", chosen)


def test_the_page_takes_chosen_and_dropped_files(url, page):
    page.goto(url)
    choose(page, {"<b>x.png": STRANGE})
    assert "<b>x.png" in page.wait_for_selector("figure.unknown").inner_text()
    transfer = page.evaluate_handle(
        "() => { const t = new DataTransfer(); t.items.add(new File([], 'e.jpg')); return t; }"
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    assert "the file is empty" in page.wait_for_selector("figure.error").inner_text()
    assert page.locator("b").count() == 0


def test_a_dropped_folder_is_read_in_order(url, page, tmp_path):
    folder = write_images(tmp_path / "pile/day", chequered(11))
    (folder / ".DS_Store").write_text("")
    page.goto(url)
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder.parent)], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, "x": 400, "y": 200, "data": data})
    page.wait_for_function("document.querySelectorAll('figure.unknown').length === 11")
    assert page.locator(".name").all_inner_texts() == [f"pile/day/{n}.png" for n in range(11)]


def test_any_format_shows_an_upright_picture(url, page):
    import pillow_heif

    pillow_heif.register_heif_opener()
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "a.tif": encoded(photo(), "TIFF"),
        "b.heic": encoded(photo(), "HEIF"),
        "c.webp": encoded(photo(), "WEBP", exif=turned),
    }
    page.goto(url)
    choose(page, files)
    page.wait_for_function("[...document.images].filter((one) => one.naturalWidth).length === 3")
    sizes = page.evaluate(
        "[...document.images].map((one) => [one.naturalWidth, one.naturalHeight])"
    )
    assert sizes == [[48, 32], [48, 32], [32, 48]]


@pytest.mark.parametrize("verdict", ["No connection", "Server busy", "No answer"])
def test_trouble_with_the_server_is_named_and_can_be_tried_again(url, page, verdict):
    troubles = {
        "No connection": lambda route: route.abort(),
        "Server busy": lambda route: route.fulfill(status=503),
        "No answer": lambda route: None,
    }
    page.clock.install()
    page.goto(url)
    page.route("**/predict*", troubles[verdict])
    with page.expect_request("**/predict*"):
        choose(page, {"1.png": KNOWN, "2.png": STRANGE})
    if verdict == "No answer":
        assert page.locator("figure.waiting .name").all_inner_texts() == ["1.png", "2.png"]
        page.clock.fast_forward(60_000)
    page.wait_for_selector("figure.failed")
    assert page.locator("strong").all_inner_texts() == [verdict] * 2
    page.unroute_all(behavior="ignoreErrors")
    page.click("#retry")
    page.wait_for_selector("figure.unknown")
    assert page.locator("strong").all_inner_texts() == ["blue", "Unknown"]
    assert "p =" not in page.inner_text("#results")


def test_the_docs_need_nothing_but_the_server(url, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{url}/docs")
    choose(page, {"x.png": STRANGE})
    page.locator("button").first.click()
    assert '"unknown":true' in page.wait_for_selector("pre:not(:empty)").inner_text()
    assert all(one.startswith(url) for one in requests)
    assert "label_set" in page.locator("code").all_inner_texts()
