import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import CLASSES, chequered, tinted, write_classes, write_images

import demur
from demur import DemurError
from demur.report.copies import folder_names

STORED = Path(__file__).parents[1] / "model" / "stored"


def contents(folder):
    return sorted(path.read_bytes() for path in folder.rglob("*.png"))


def test_the_loop_from_unlabelled_images_to_a_better_model(
    run, page, weights, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("train"), 60)
    write_classes(Path("month"), 25, (*CLASSES, "yellow"), seed=1)
    write_classes(Path("test"), 25, (*CLASSES, "yellow"), seed=2)
    assert run("train", "train", "-o", "old.demur", "--backbone", weights)[0] == 0
    before = contents(Path("month"))

    options = "--json", "r.json", "--report", "r.html", "--sort", "sorted"
    code, out, _ = run("review", "old.demur", "month", *options)
    found = json.loads(Path("r.json").read_text())
    assert code == 0 and out.startswith("Something has changed.")
    assert found["images"] == 100 and found["changed"] and found["p_value"] < 0.01
    first = found["groups"][0]
    assert {Path(path).parent.name for path in first["paths"]} == {"yellow"}
    assert len(first["paths"]) >= 20 and set(first["paths"]) <= set(found["flagged"])
    assert contents(Path("sorted")) == contents(Path("month")) == before

    page.goto(Path("r.html").absolute().as_uri())
    group = page.locator(".group").first
    assert f"Nearest known class: {first['nearest_class']}" in group.inner_text()
    assert group.locator("img").count() >= 20 + 6 and "Showing 2" in group.inner_text()
    page.set_viewport_size({"width": 375, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    shutil.copytree("sorted/new-1", "train/yellow")
    assert run("train", "train", "-o", "new.demur", "--backbone", weights)[0] == 0
    code, out, _ = run("compare", "old.demur", "new.demur", "--known", "test", "--json", "c.json")
    compared = json.loads(Path("c.json").read_text())
    assert code == 0 and "better at naming known images" in out
    assert compared["added_classes"] == ["yellow"]
    taught = [one for one in compared["changed"] if one["new"] == "yellow"]
    assert len(taught) >= 15 and {one["outcome"] for one in taught} == {"better"}


def test_without_drift_it_flags_what_predict_does_and_skips_bad_files(frozen_file):
    model, images = demur.load(frozen_file), [*tinted(15, seed=11)[0], b""]
    found = demur.review(model, images)
    assert not found.changed and found.images == 45 and found.expected == 2.25
    assert found.flagged == [row.path for row in model.predict(images) if row.unknown]
    assert found.skipped == [{"path": "input 45", "error": "the file is empty"}]
    with pytest.raises(DemurError, match="no image to review"):
        demur.review(model, [b""])


def test_sorting_keeps_every_image_and_never_writes_into_a_used_folder(model, tmp_path):
    for seed, day in enumerate(("a/x", "b/x", "c/x")):
        write_images(tmp_path / "month" / day, chequered(4, seed=seed))
    demur.review(model, [tmp_path / "month", tinted(1)[0]], sort=tmp_path / "out")
    copied = contents(tmp_path / "out")
    assert len(copied) == 15 and set(contents(tmp_path / "month")) < set(copied)
    with pytest.raises(DemurError, match="not empty"):
        demur.review(model, tmp_path / "month", sort=tmp_path / "out")
    assert contents(tmp_path / "out") == copied


def test_a_class_name_cannot_leave_the_folder_or_take_anothers():
    names = ["../up", "a/b", "a_b", "Cat", "cat", "..", "写真"]
    assert folder_names(names) == ["_._up", "a_b", "a_b-2", "Cat", "cat-2", "__", "写真"]


def test_a_model_of_version_1_can_review_once_it_is_calibrated():
    old = demur.load(STORED / "v1-scratch.demur")
    with pytest.raises(DemurError, match="demur calibrate"):
        demur.review(old, chequered(3))
    calibrated = demur.calibrate(old, tinted(20, seed=9)[0], false_alarm=0.1)
    assert demur.review(calibrated, np.concatenate([tinted(5, seed=3)[0], chequered(20)])).changed
