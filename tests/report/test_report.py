import re

import pytest
from support import TINY, chequered, tinted, write_classes, write_images

import demur
from demur.report import predictions

NAMES = ("<img src=x onerror=alert(1)>", "$\\frac{ & 写真", "_" + "long" * 30)


def counts(page):
    return [
        int(re.search(r": (\d+) of", text)[1])
        for text in page.locator("#counts li").all_inner_texts()
    ]


def test_the_evaluation_report_in_a_browser(page, tmp_path, weights):
    (
        write_classes(tmp_path / "train", 30, NAMES),
        write_classes(tmp_path / "test", 30, NAMES, seed=4),
    )
    # The untrained backbone finds copies by chance, and its cautious rates would end early.
    model = demur.train(tmp_path, backbone=weights, false_alarm=0.2, near_copies=False)
    name = "</script><b>near"
    figures = demur.evaluate(
        model, tmp_path, {name: tinted(10, 6, seed=2)[0]}, report=tmp_path / "r.html"
    )
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())

    caught = figures["unknown"][name]["caught"]
    assert (
        page.inner_text("#verdict") == f"At 20% false alarms it catches {caught:.0%} of “{name}”."
    )
    assert counts(page) == (start := [round(figures["false_alarm_rate"] * 90), round(caught * 60)])
    page.locator("#threshold").fill("0")
    assert counts(page)[0] >= 85
    page.click("#reset")
    assert counts(page) == start

    page.locator("#threshold").fill("120")
    slid, flag = counts(page), page.inner_text("#flag").split()
    again = demur.evaluate(
        model, tmp_path, {name: tinted(10, 6, seed=2)[0]}, false_alarm=float(flag[1])
    )
    assert flag[0] == "--false-alarm" and slid != start
    assert slid == [
        round(again.false_alarm_rate * 90),
        round(again["unknown"][name]["caught"] * 60),
    ]

    text = page.inner_text("body")
    assert all(
        part in text
        for part in (*NAMES, "ROC", "confidence honest", "Worst misses", "Worst false alarms")
    )
    assert page.locator("b, img[src=x]").count() == 0
    assert page.locator(".case").first.locator("img").count() == 4
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url for url in requests if not url.startswith("data:")] == [
        (tmp_path / "r.html").as_uri()
    ]
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_audit_report_agrees_with_its_figures(page, tmp_path, weights):
    figures = demur.audit(tinted(25, 8), backbone=weights, report=tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    assert f"catches {figures['caught']:.0%} of a class" in page.inner_text("#verdict")
    assert counts(page)[1] == round(figures["caught"] * 200)
    assert "dim light" in page.inner_text("body")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_training_report_claims_only_what_was_tried(tmp_path, weights, is_frozen):
    demur.train(
        tinted(20), report=tmp_path / "r.html", **({"backbone": weights} if is_frozen else TINY)
    )
    assert ("No unknown images were tried" in (tmp_path / "r.html").read_text()) != is_frozen


def test_the_slider_agrees_with_its_counts_after_back(page, model, photos, others, tmp_path):
    demur.evaluate(model, photos, others, report=tmp_path / "r.html")
    (tmp_path / "elsewhere.html").write_text("elsewhere")
    page.goto((tmp_path / "r.html").as_uri())
    page.locator("#threshold").fill("3")
    page.goto((tmp_path / "elsewhere.html").as_uri())
    page.go_back()
    page.wait_for_timeout(200)
    shown = counts(page)
    page.dispatch_event("#threshold", "input")
    assert counts(page) == shown


def test_a_confusion_leads_to_its_images(page, model, tmp_path):
    write_classes(tmp_path / "test", 10, seed=6)
    misfiled = (tmp_path / "test/red/3.png").rename(tmp_path / "test/blue/misfiled.png")
    figures = demur.evaluate(model, tmp_path / "test", report=tmp_path / "r.html")
    assert figures.mistakes == [{"path": str(misfiled), "truth": "blue", "guess": "red"}]
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "r.html").as_uri())
    page.click(".confusion a")
    assert page.inner_text("details[open] pre") == str(misfiled)
    page.get_by_alt_text("blue, taken for red").click()
    assert page.inner_text("#caption") == "blue, taken for red"
    fits = "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    assert page.evaluate(fits)


def test_a_set_called_test_is_named_with_its_folder(model, photos, tmp_path):
    flowers = write_images(tmp_path / "flowers/test", chequered(5))
    figures = demur.evaluate(model, photos, flowers, report=tmp_path / "r.html")
    assert list(figures["unknown"]) == ["test"]
    assert "“flowers/test”" in (tmp_path / "r.html").read_text()


def test_the_prediction_report_says_why(page, run, frozen_file, tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "MOST_SHOWN", 4)
    write_images(tmp_path / "images/monday", tinted(2, seed=3)[0])
    for day in ("tuesday", "<b>wednesday"):
        write_images(tmp_path / "images" / day, [chequered(1, 40)[0][:20]])
    (tmp_path / "images/broken.png").write_text("no")
    code, out, err = run(
        "predict", frozen_file, tmp_path / "images", "--report", tmp_path / "r.html"
    )
    count = f"{out.count('(unknown)')} of 8 images are unknown; 0.4 are expected by chance."
    assert code == 1 and count in err

    page.goto((tmp_path / "r.html").as_uri())
    text, first = page.inner_text("body"), page.locator(".answer").first
    assert all(
        part in text for part in (count, "Showing 4 of 8", "broken.png", "<b>wednesday/0.png")
    )
    reasons = {one.reason for one in demur.load(frozen_file).state.detector.readouts.each}
    assert re.search(r"Mainly because (.*)\.", first.inner_text())[1] in reasons
    assert first.locator("img").count() == 4 and "broken.png" in page.inner_text("header")
    first.locator("button").first.click()
    assert page.inner_text("#path").endswith("day/0.png")
    size = "(image) => [image.naturalWidth, image.naturalHeight]"
    assert page.locator("dialog img").evaluate(size) == [40, 20]
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light and page.locator("b").count() == 0


def test_the_review_page_shows_a_group_from_end_to_end_beside_its_class(
    page, frozen_file, tmp_path
):
    images = write_classes(tmp_path / "new", 30, ("blue", "green", "red", "yellow"), seed=1)
    found = demur.review(frozen_file, images, report=tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    typical, least_typical, known = page.locator(".group").first.locator(".tiles").all()
    assert [one.locator("img").count() for one in (typical, least_typical, known)] == [18, 6, 6]
    last = least_typical.locator("button").first.get_attribute("data-path")
    assert last in found.groups[0]["paths"][-6:] and "never the original" in page.inner_text(
        "header"
    )
