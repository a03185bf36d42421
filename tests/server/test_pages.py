import csv

import pytest
from PIL import Image
from serving import serving
from support import chequered, encoded, photo, tinted, write_images

import demur
from demur.server.access import Access

KNOWN, STRANGE = encoded(tinted(1, seed=3)[0][0]), encoded(chequered(1)[0])


@pytest.fixture
def url(model):
    with serving(model) as client:
        yield str(client.base_url)


def choose(page, files):
    chosen = [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
    page.set_input_files("input[name=files], #files", chosen)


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
    folder = write_images(tmp_path / "new/day", chequered(11))
    (folder / ".DS_Store").write_text("")
    page.goto(url)
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder.parent)], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, "x": 400, "y": 200, "data": data})
    page.wait_for_function("document.querySelectorAll('figure.unknown').length === 11")
    assert page.locator(".name").all_inner_texts() == [f"new/day/{n}.png" for n in range(11)]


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


@pytest.mark.parametrize("verdict", ["No connection", "Server busy", "No answer", "Server error"])
def test_trouble_with_the_server_is_named_and_can_be_tried_again(url, page, verdict):
    troubles = {
        "No connection": lambda route: route.abort(),
        "Server busy": lambda route: route.fulfill(status=503),
        "No answer": lambda route: None,
        "Server error": lambda route: route.fulfill(body="<html>Log in</html>"),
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
    assert "JSON" not in page.inner_text("#results")
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.path().read_text("utf-8-sig").count("it got no answer") == 2
    page.unroute_all(behavior="ignoreErrors")
    page.click("#retry")
    page.wait_for_selector("figure.unknown")
    assert [text.split()[0] for text in page.locator("strong").all_inner_texts()] == [
        "blue",
        "Unknown",
    ]
    assert page.evaluate("document.activeElement.id") == "count"
    assert "p =" not in page.inner_text("#results")


def test_the_docs_need_nothing_but_the_server(url, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{url}/docs")
    choose(page, {"x.png": STRANGE})
    page.locator("button").first.click()
    assert '"unknown":true' in page.wait_for_selector("main pre:has-text('200')").inner_text()
    assert f"{url}/predict" in page.inner_text("#example")
    assert all(one.startswith(url) for one in requests)
    assert "label_set" in page.locator("code").all_inner_texts()


def test_the_page_asks_for_the_key_until_it_is_right_and_keeps_it(model, page):
    with serving(model, Access(key="s3cret")) as client:
        page.goto(str(client.base_url))
        for key, words in (("wrong", "needs its key"), ("s3cret", "not the server's")):
            page.wait_for_selector(f'#key:has-text("{words}")')
            page.fill("#key input", key)
            page.keyboard.press("Enter")
        page.wait_for_selector("#classes:has-text('blue')")
        page.reload()
        choose(page, {"x.png": STRANGE})
        page.wait_for_selector("figure.unknown")


def test_results_are_counted_filtered_saved_kept_and_cleared(url, page, tmp_path):
    page.goto(url)
    page.set_input_files("#folder", write_images(tmp_path / "day", chequered(2)))
    page.wait_for_selector("#count:text-is('2 images: 2 unknown')")
    choose(page, {"=1+1.png": b""})
    page.wait_for_selector("figure.error")
    page.reload()
    assert page.inner_text("#count") == "3 images: 2 unknown, 1 unreadable"
    page.select_option("#filter", "unknown")
    assert page.locator(".name:visible").all_inner_texts() == ["day/0.png", "day/1.png"]
    with page.expect_download() as download:
        page.click("#save")
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert [(row["path"], row["unknown"]) for row in rows] == [
        ("'=1+1.png", ""),
        ("day/0.png", "true"),
        ("day/1.png", "true"),
    ]
    page.click("#clear")
    page.reload()
    assert page.locator("figure").count() == 0


def test_the_page_follows_another_model_and_marks_a_borderline_image(url, page):
    page.goto(url)
    page.wait_for_selector("#classes:has-text('blue')")
    row = {"label": "good", "best_guess": "good", "confidence": 1, "p_value": 0.06}
    other = {"classes": ["good"], "false_alarm": 0.05}
    page.route("**/health", lambda route: route.fulfill(json=other))
    page.route("**/predict*", lambda route: route.fulfill(json={"predictions": [row]}))
    choose(page, {"x.png": KNOWN})
    assert "94% of known images" in page.wait_for_selector("figure.borderline").inner_text()
    assert page.inner_text("#classes") == "Knows: good"


def test_a_heat_map_can_be_hidden_and_enlarged(one_class_file, page):
    with serving(demur.load(one_class_file)) as client:
        page.goto(str(client.base_url))
        choose(page, {"x.png": STRANGE})
        small = page.wait_for_selector(".frame .heat").bounding_box()["width"]
        page.uncheck("#show-heat")
        assert not page.is_visible(".frame .heat") and page.is_visible(".frame .picture")
        page.check("#show-heat")
        page.click(".frame")
        assert page.wait_for_selector("#large .heat").bounding_box()["width"] > 2 * small
