"""What one verb promised, the next keeps or withdraws."""

import json

import numpy as np
import pytest
from support import overlapping, tiles, tinted, write_images

import demur
from demur import DemurError
from demur.datasets.dataset import Dataset
from demur.model.sources import training_set


def by_day(folder, classes, per_day, seed):
    images, labels = tinted(2 * per_day, 5, seed=seed)
    for label, name in classes.items():
        for day, own in enumerate(np.split(images[labels == label], 2)):
            write_images(folder / name / f"day{day}", own)
    return folder


def summary(run, model, folder):
    model.save(folder / "shown.demur")
    return " ".join(run("info", folder / "shown.demur")[1].split())


@pytest.fixture(scope="module")
def numbered(weights):
    return demur.train(tinted(30), backbone=weights)


def test_a_lone_folder_of_faults_is_never_taken_for_good(one_class_file, tmp_path):
    cracks = write_images(tmp_path / "crack", tiles(25, 5, (8, 16)))
    for verb in (demur.teach, demur.evaluate):
        with pytest.raises(DemurError, match="'crack'"):
            verb(one_class_file, cracks.parent)
    with pytest.raises(DemurError, match="0 that can serve"):
        demur.calibrate(one_class_file, cracks.parent)


def test_a_kind_of_fault_and_an_unknown_set_may_share_a_name(one_class_file, parts, tmp_path):
    alone = demur.evaluate(one_class_file, parts)["unknown"]
    more = write_images(tmp_path / "crack", tiles(3, 6, (8, 8)))
    both = demur.evaluate(one_class_file, parts, more)["unknown"]
    assert both[f"{parts.name}/crack"] == alone["crack"] and both.keys() > alone.keys()


def test_the_good_class_may_have_any_name_in_a_comparison(weights):
    old, new = (
        demur.train((tiles(25), [name] * 25), backbone=weights, one_class=True)
        for name in ("good", "ok")
    )
    found = demur.compare(old, new, tiles(20, 4))
    assert (found["outcome"], found["changed"], found["added_classes"]) == ("same", [], [])


def test_teaching_keeps_a_threshold_that_few_groups_set(numbered, caplog):
    images, labels = tinted(20, seed=3)
    site = Dataset.of("site", images // 2, labels, groups=[f"{row % 10}" for row in range(60)])
    calibrated = demur.calibrate(numbered, site, accept_accuracy=True)
    taught = demur.teach(calibrated, tinted(1, seed=4))
    assert taught.info()["images"]["calibrate"] == 63 and "are left" not in caplog.text
    demur.teach(calibrated, site.subset(np.arange(50)))
    assert "Only 10 of the images that set the threshold are left" in caplog.text


def test_training_images_stand_in_only_for_images_like_them(weights):
    model, (images, labels) = demur.train(tinted(60), backbone=weights), tinted(8, seed=3)
    alike = demur.calibrate(model, (images, labels))
    assert demur.teach(alike, forget=["0"]).info()["images"]["calibrate"] == 16 + 120
    shifted = demur.calibrate(model, (255 - images, labels), accept_accuracy=True)
    with pytest.raises(DemurError, match=r"Only 16 .* would be called unknown"):
        demur.teach(shifted, forget=["0"])


def test_calibrating_again_keeps_the_kind_of_threshold(numbered):
    def kind(model):
        return isinstance(model.info()["threshold"], dict), model.info()["confidence"]

    site = tinted(30, seed=3)
    first = demur.calibrate(numbered, site, false_alarm=0.3, per_class=True, confidence=0.8)
    assert kind(demur.calibrate(first, site)) == (True, 0.8)
    assert kind(demur.calibrate(first, site, per_class=False, confidence=0)) == (False, None)


def test_columns_keep_the_roles_that_they_had_in_training(weights, tmp_path):
    def table(name, seed, header="path,tint,label,patient"):
        images, labels = tinted(20, seed=seed)
        write_images(tmp_path / name, images)
        rows = (f"{name}/{row}.png,t{label},x,{row // 4}" for row, label in enumerate(labels))
        (path := tmp_path / f"{name}.csv").write_text("\n".join([header, *rows]))
        return path

    model = demur.train(
        table("a", 0), tmp_path / "m", backbone=weights, label_column="tint", group_column="patient"
    )
    assert demur.evaluate(tmp_path / "m", table("d", 3))["accuracy"] > 0.9
    assert demur.compare(tmp_path / "m", tmp_path / "m", table("d", 3))["outcome"] == "same"
    with pytest.raises(DemurError, match="has 15 that can serve"):
        demur.calibrate(model, table("b", 1), confidence=0.9)
    assert demur.calibrate(model, table("c", 2, "path,label,note,other")).info()["accuracy"] > 0.9


def test_whole_images_stay_whole_and_unlabelled_ones_unlabelled(weights, tmp_path):
    def table(name, seed):
        images, labels = tinted(20, 4, seed=seed)
        write_images(tmp_path / name, images)
        rows = (f"{name}/{row}.png,t{label},0,0,2,2" for row, label in enumerate(labels))
        (path := tmp_path / f"{name}.csv").write_text("\n".join(["path,label,x,y,w,h", *rows]))
        return path

    demur.train(table("a", 0), tmp_path / "m", backbone=weights, box_format="none", unlabelled="t3")
    assert demur.evaluate(tmp_path / "m", table("b", 1))["false_alarm_rate"] < 0.2
    (later := table("b", 1)).write_text(later.read_text().replace(",t0,", ",NA,", 5))
    assert demur.teach(tmp_path / "m", later).classes == ["t0", "t1", "t2"]
    taught = demur.teach(tmp_path / "m", table("b", 1), unlabelled="")
    assert demur.evaluate(taught, table("c", 2))["known_images"] == 80


def test_days_of_good_images_serve_every_verb(weights, tmp_path):
    for day, split in enumerate(["train", "train", "train", "val", "val"]):
        write_images(tmp_path / "parts" / split / f"day{day}", tiles(12, day))
        write_images(tmp_path / "later" / f"day{day}", tiles(6, 10 + day))
    options = {"backbone": weights, "one_class": True, "folds": "group"}
    with pytest.raises(DemurError, match="splits/batches"):
        demur.train(tmp_path / "parts", **options)
    model = demur.train(tmp_path / "parts", layout="splits/batches", **options)
    assert model.info()["images"]["calibrate"] == 24 and len(training_set(model.state)) == 36
    for verb in (demur.calibrate, demur.teach, demur.evaluate):
        with pytest.raises(DemurError, match="could be kinds of faults"):
            verb(model, tmp_path / "later")
        verb(model, tmp_path / "later", layout="batches")


@pytest.mark.parametrize("verb", ["train", "teach"])
def test_a_second_set_of_outliers_does_not_replace_the_first(run, verb):
    code, _, said = run(verb, "x", "-o", "y", "--outliers", "a", "--outliers=b")
    assert code == 2 and "--outliers takes one set" in said


def test_a_new_class_with_subfolders_needs_a_layout(numbered, tmp_path):
    lesson = by_day(tmp_path, {3: "horse"}, 10, 5)
    with pytest.raises(DemurError, match="If that folder is a new class"):
        demur.teach(numbered, lesson)
    for layout, added in (("classes", ["horse"]), ("batches", ["day0", "day1"])):
        assert demur.teach(numbered, lesson, layout=layout).classes[3:] == added


def test_subfolders_stay_groups_for_a_model_that_was_trained_so(weights, tmp_path):
    images, labels = tinted(30)
    grouped = Dataset.of("days", images, labels, groups=[f"{row % 30}" for row in range(90)])
    model = demur.train(grouped, backbone=weights, folds="group")
    with pytest.raises(DemurError, match="share groups"):
        demur.calibrate(
            model, by_day(tmp_path / "a", dict(enumerate("012")), 20, 6), confidence=0.9
        )
    with pytest.raises(DemurError, match="If that folder is a new class"):
        demur.teach(model, by_day(tmp_path / "b", {3: "horse"}, 10, 7))


def test_calibrating_names_the_classes_that_it_did_not_see(numbered, caplog):
    images, labels = tinted(30, seed=8)
    calibrated = demur.calibrate(numbered, (images[labels == 1], labels[labels == 1]))
    assert calibrated.info()["too_few"] == ["0", "2"] and "No image is of '0', '2'" in caplog.text


def test_the_summary_claims_only_what_still_holds(numbered, run, tmp_path):
    unlabelled = demur.calibrate(numbered, Dataset.of("site", tinted(20, seed=9)[0]))
    assert "on earlier images" in summary(run, unlabelled, tmp_path)
    sure = demur.calibrate(numbered, tinted(30, seed=9), confidence=0.9)
    assert "with 90% confidence, at most 5%" in (shown := summary(run, sure, tmp_path))
    assert "on those" in shown and "did not learn from" in shown
    shown = summary(run, demur.teach(sure, tinted(2, seed=10)), tmp_path)
    assert "about 5% of known" in shown and "did not learn from" not in shown


def test_images_that_set_a_threshold_count_for_no_wrong_names(numbered):
    site = tinted(20, seed=11)
    figures = demur.compare(numbered, demur.calibrate(numbered, site), site)["figures"]
    assert "named_rightly" in figures and "named_wrongly" not in figures


def test_the_estimator_withholds_unsure_answers(weights):
    options = {"backbone": weights, "unknown_label": -1, "options": {"max_error": 0.05}}
    classifier = demur.DemurClassifier(**options).fit(*overlapping(200))
    images, _ = overlapping(50, seed=1)
    rows = classifier.model_.predict(images)
    assert any(row.unsure for row in rows)
    assert (classifier.predict(images) == -1).tolist() == [row.label is None for row in rows]


def test_a_shared_model_does_not_name_a_forgotten_class(frozen_file, tmp_path):
    name = demur.load(frozen_file).classes[0]
    demur.share(demur.teach(frozen_file, forget=name)).save(tmp_path / "m.demur")
    assert f'"{name}"' not in json.dumps(demur.load(tmp_path / "m.demur").info())
