"""Later days, few groups and another light: what `train`, `calibrate` and `review` say."""

import shlex
import shutil
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.stats import norm
from support import CLASSES, TINY, tinted, write_classes

import demur
from demur.analysis.recalibration import caught_after, has_collapsed
from demur.base.options import TrainOptions
from demur.datasets.dates import UNDATED, day_in
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.run import prepared


def named(images, labels):
    return images, [CLASSES[label] for label in labels]


def dimmed(per_class, seed):
    images, labels = tinted(per_class, seed=seed)
    return named((images * 0.6 + 60).astype(np.uint8), labels)


def with_groups(path, images, labels, groups):
    np.savez(path, images=images, labels=labels, groups=np.array(groups))
    return path


def five_days():
    """On the last, red and green have swapped their looks."""
    images, labels = tinted(40)
    days = np.arange(120) % 5 + 1
    return images, np.where((days == 5) & (labels > 0), 3 - labels, labels), days


@pytest.mark.parametrize("dated_by", ["group", "exif"])
def test_train_tries_the_latest_days_and_stores_no_date(dated_by, run, weights, tmp_path):
    (images, labels, days), data, file = five_days(), tmp_path / "data", tmp_path / "m.demur"
    if dated_by == "group":
        data = with_groups(tmp_path / "d.npz", images, labels, [f"2019-7-{8 + d}" for d in days])
    else:
        for row, pixels in enumerate(images):
            exif = Image.Exif()
            taken = f"2019:07:{8 + days[row]:02} 10:00:00"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
            (folder := data / CLASSES[labels[row]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{row}.jpg", exif=exif, quality=95)
    code, out, _ = run("train", data, "-o", file, "--backbone", weights, "--no-near-copies")
    latest = demur.load(file).info()["latest_days"]
    assert code == 0 and "Latest days" in out
    assert (latest["days"], latest["images"]) == (1, 24)
    assert latest["accuracy"] == pytest.approx(1 / 3)
    for text in ("2019-", "2019:", str(date(2019, 7, 13).toordinal())):
        assert text.encode() not in file.read_bytes()


def test_without_dates_there_is_no_such_figure(frozen_file):
    assert "latest_days" not in demur.load(frozen_file).info()


def test_a_date_starts_with_its_year():
    for text in ("2024-03-04", "cam1_20240304_1200", "2024/3/4", "2024-03-04T10:00:00"):
        assert day_in(text) == date(2024, 3, 4).toordinal()
    for text in ("03/04/2024", "2024-13-01", "patient 120240304", "0000:00:00 00:00:00", ""):
        assert day_in(text) == UNDATED


@pytest.mark.parametrize("days", [1, 2])
def test_a_class_of_one_or_two_groups_leaves_detection_on(days, weights, tmp_path, caplog):
    images, labels = tinted(60)
    groups = np.where(labels == 2, np.arange(180) % 20 // 19 * (days - 1), np.arange(180) % 6)
    data = with_groups(tmp_path / "d.npz", images, labels, groups.astype(str))
    model, new = demur.train(data, backbone=weights, quiet=True), tinted(30, 4, seed=3)[0][90:]
    assert "Too few groups of '2'" in caplog.text and model.info()["accuracy"] > 0.95
    assert np.mean([row.unknown for row in model.predict(new)]) > 0.9


def test_a_collapse_is_large_and_beyond_chance():
    def after(right, images):
        return has_collapsed(0.96, 200, np.arange(images) < right)

    assert after(91, 140) and not after(17, 20) and not after(1800, 2000)


def test_calibrate_stops_at_a_collapse_and_points_to_teach(run, frozen_file, tmp_path):
    data, new = write_classes(tmp_path / "later", 20, CLASSES[::-1], seed=7), tmp_path / "new.demur"
    code, _, error = run("calibrate", frozen_file, data, "-o", new)
    assert code != 0 and "33%" in error and "demur teach" in error and not new.exists()
    assert run("calibrate", frozen_file, data, "-o", new, "--accept-accuracy")[0] == 0


def test_calibrate_without_labels_says_what_it_gives_up(frozen_file, caplog):
    old = demur.load(frozen_file)
    info = demur.calibrate(old, dimmed(20, seed=7)[0]).info()
    cost = info["calibrated_on"]
    assert cost["flagged_before"] > 0.5 and cost["caught_before"] == old.info()["expected_caught"]
    assert info["expected_caught"] == cost["caught_after"] < cost["caught_before"]
    assert f"catch about {cost['caught_after']:.0%}" in caplog.text and "demur teach" in caplog.text


def test_the_estimate_of_the_catch_agrees_with_a_simulation():
    random = np.random.default_rng(0)
    known, new = 3 * random.normal(size=20_000), 3 * random.normal(2, 0.85, 20_000)
    scores, low = SimpleNamespace(scores=torch.from_numpy(known)), 3 * norm.ppf(0.95)
    old, later = (SimpleNamespace(calibration=scores, thresholds=[one]) for one in (low, low + 3))
    estimate = caught_after(np.mean(new > low), old, later)
    assert estimate == pytest.approx(np.mean(new > low + 3), abs=0.02)


def test_review_calls_another_light_a_shift_and_offers_no_new_kinds(frozen_file, page, tmp_path):
    found = demur.review(frozen_file, dimmed(25, seed=8)[0], report=tmp_path / "r.html")
    assert found.moved_classes == list(CLASSES) and found.groups == found.lone == []
    assert "demur teach" in found.advice[0]
    page.goto((tmp_path / "r.html").as_uri())
    assert "demur label FOLDER" in page.inner_text("#next") and page.locator(".case").count() == 24


def test_the_reports_commands_keep_awkward_names_whole(run, frozen_file, page, tmp_path):
    kinds, report = (*CLASSES, "yellow"), tmp_path / "r.html"
    folder = write_classes(tmp_path / "it's $(May) <b>;  June", 25, kinds, seed=1)
    model, copies = shutil.copy(frozen_file, tmp_path / "my model.demur"), tmp_path / "a & b"
    assert run("review", model, folder, "--report", report, "--sort", copies)[0] == 0
    page.goto(report.as_uri())
    label, teach = (shlex.split(one.inner_text()) for one in page.locator(".command pre").all())
    new = tmp_path / "my model-2.demur"
    assert label == ["demur", "label", str(folder), "--model", str(model), "-o", str(new)]
    (copies / "new-1").rename(copies / "yellow")
    for other in copies.iterdir():
        if other.name not in kinds:
            shutil.rmtree(other)
    assert run(*teach[1:])[0] == 0 and "yellow" in demur.load(new).classes


def test_train_takes_a_partly_labelled_table(run, weights, tmp_path):
    paths = sorted(write_classes(tmp_path / "photos", 30).rglob("*.png"))
    rows = [f"{path},{path.parent.name * (row % 2)}" for row, path in enumerate(paths)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    code, _, notes = run("train", table, "-o", tmp_path / "m.demur", "--backbone", weights)
    info = demur.load(tmp_path / "m.demur").info()
    assert code == 0 and "45 " in notes
    assert info["classes"] == list(CLASSES) and info["images"]["fit"] == 45


def test_a_released_checkpoint_still_holds_out_whole_groups(tmp_path):
    groups = np.where(np.arange(180) >= 120, np.arange(180) % 2, np.arange(180) % 6)
    data = with_groups(tmp_path / "d.npz", *tinted(60), groups.astype(str))
    with prepared(data, TrainOptions.gather({**TINY, "near_copies": False})) as (_, inputs):
        for counts_once in (False, True):
            split = with_near_copies_grouped(inputs, None, counts_once).held_out_split()
            shared = set(groups[split.fit.rows]) & set(groups[split.calibrate.rows])
            assert bool(shared) == counts_once
