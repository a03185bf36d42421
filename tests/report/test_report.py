import re

import pytest
from support import TINY, tinted, write_classes

import demur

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
    model, name = demur.train(tmp_path, backbone=weights, false_alarm=0.2), "</script><b>near"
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
    assert counts(page)[0] >= 88
    page.click("#reset")
    assert counts(page) == start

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
