"""No figure may rest on what it is tested on, or on what else was asked for."""

import json
import re

import numpy as np
import pytest
from support import TINY, chequered, overlapping, tiles, tinted, write_classes, write_images

import demur
from demur import DemurError


def test_test_images_that_joined_the_training_folder_fit_no_score(weights, others, tmp_path):
    model = demur.train(data := write_classes(tmp_path / "data", 30), backbone=weights)
    test = write_classes(tmp_path / "test", 10, seed=5)
    before = demur.evaluate(model, test, others, score="knn")["scores"]
    for folder in test.iterdir():
        (data / folder.name / "new").symlink_to(folder)
    assert demur.evaluate(model, test, others, score="knn")["scores"] == before
    with pytest.raises(DemurError, match="fitted on the test images"):
        demur.evaluate(model, test, others, score="knn", fit=test)


def test_a_score_that_looks_inside_leaves_the_models_own_figures(weights):
    model = demur.train(data := tinted(30), backbone=weights, precision="int8")
    model.state.networks[0].set_precision("int8")
    sets = tinted(20, seed=1), chequered(20)
    alone, beside = (demur.evaluate(model, *sets, score=one, fit=data) for one in (None, "odin"))
    assert beside["ece"] == alone["ece"] and beside["unknown"] == alone["unknown"]


def test_further_scores_learn_from_the_models_outliers(weights, tmp_path, caplog):
    data, (images, labels) = tinted(30), tinted(40, 4, seed=1)
    outliers = write_images(tmp_path / "junk", images[labels == 2][:20] // 8 * 7)
    sets = tinted(20, seed=2), images[labels == 2][20:] // 8 * 7
    options = {"backbone": weights, "outliers": outliers}
    expected = demur.evaluate(demur.train(data, score="knn", **options), *sets)["unknown"]
    model = demur.train(data, **options)
    assert demur.evaluate(model, *sets, score="knn", fit=data)["scores"]["knn"] == expected
    outliers.rename(tmp_path / "moved")
    assert demur.evaluate(model, *sets, score="knn", fit=data)["scores"]["knn"] != expected
    assert "outliers cannot be found" in caplog.text


def test_known_images_are_no_outliers(weights, caplog):
    images, labels = tinted(20)
    with pytest.raises(DemurError, match="20 of the 20 outliers are known"):
        demur.train((images, labels), backbone=weights, outliers=images[:20])
    junk = chequered(20)
    found, expected = (
        demur.audit((images, labels), backbone=weights, outliers=outliers)["classes"]
        for outliers in (np.concatenate([junk, images[:20]]), junk)
    )
    assert found == expected and "They count as known" in caplog.text


def test_an_unreadable_outlier_is_counted(weights):
    model = demur.train(tinted(20), backbone=weights, outliers=[*chequered(9), b"broken"])
    assert model.info()["images"]["skipped"] == 1


def test_an_audit_of_two_classes_names_its_stand_in(weights, other_weights):
    figures = demur.audit(tinted(30, 2), backbone=f"{weights},{other_weights}")
    assert "a one-class model of the other stands in" in figures["verdict"]
    with pytest.raises(DemurError, match="Two classes are audited by a one-class model"):
        demur.audit(tinted(22, 2), **TINY)


def test_a_score_that_is_constant_for_one_class_is_refused():
    with pytest.raises(DemurError, match="the same for every image"):
        demur.train(tiles(40), one_class=True, score="msp", **{**TINY, "epochs": 1})


@pytest.mark.parametrize(
    "options",
    [{"crops": False}, {"views": 2}, {"recipe": "fine-tune", "epochs": 1, "width": 0.5}],
)
def test_an_option_without_effect_is_named(options, weights, caplog):
    info = demur.train(tinted(20), backbone=weights, **options).info()
    assert "will have no effect" in caplog.text and info.get("width", 1) == 1


def test_the_slider_counts_the_false_alarms_of_the_figures(weights, tmp_path):
    held, fresh = overlapping(20, seed=1), overlapping(15, seed=2)
    model = demur.train({"train": overlapping(30), "val": held}, backbone=weights)
    both = tuple(map(np.concatenate, zip(held, fresh, strict=True)))
    figures = demur.evaluate(model, both, report=tmp_path / "r.html", false_alarm=0.3)
    shown = re.search('id="scores"[^>]*>(.*?)</script>', (tmp_path / "r.html").read_text(), re.S)
    known = json.loads(shown[1])["series"][0]
    assert (known["total"], known["flagged"][0] / 45) == (45, figures["false_alarm_rate"])
