"""A model file shows no picture and no path, while its owner's reports still do."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import chequered, tinted, write_classes, write_images

import demur
from demur import DemurError
from demur.datasets.unlabelled import prediction_inputs
from demur.model.model import Model
from demur.model.sources import ExampleFiles
from demur.report.predictions import PredictionReport
from demur.runtime.predictor import predicted_images

SECRETS = (b"ward-7", b"jane-doe", b"acme", b"\xff\xd8\xff\xe0", b"\x89PNG")


def shown_by(path):
    return [secret for secret in SECRETS if secret in path.read_bytes()]


def examples_in_report(model, folder):
    loaded = demur.load(model)
    report, images = PredictionReport(folder / "why.html", loaded, 0.05), tinted(1, 1, seed=9)[0]
    for answer in predicted_images(loaded, prediction_inputs(images), loaded._explainer()):
        report.add(answer)
    report.write("")
    return (folder / "why.html").read_text().count('class="picture"') - 1


@pytest.fixture
def train(tmp_path, weights, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in list(write_classes(tmp_path / "ward-7", 20).glob("*/*")):
        path.rename(path.with_name(f"jane-doe-{path.name}"))
    shutil.copytree(weights, "acme")
    write_images(tmp_path / "acme-rejects", chequered(8))
    given = {"backbone": "acme", "outliers": "acme-rejects", "data_root": "acme-sets"}

    def train(**options):
        demur.train("ward-7", "m.demur", near_copies=False, **given, **options)
        return tmp_path / "m.demur"

    return train


def test_a_model_shows_nothing_of_its_sources_also_after_calibration(train, tmp_path):
    model = train(recipe="best")
    assert shown_by(model) == []
    demur.calibrate(model, write_classes(tmp_path / "acme-site", 10, seed=3)).save("site.demur")
    assert shown_by(tmp_path / "site.demur") == []
    assert examples_in_report("site.demur", tmp_path) == 3


def test_text_that_nobody_thought_of_is_withheld(model, tmp_path):
    record = {**model.state.record, "new": {"where": ["acme"], "by": {"ward-7": 1}, "count": 2}}
    Model(replace(model.state, record=record)).save(tmp_path / "m.demur")
    assert shown_by(tmp_path / "m.demur") == []
    assert demur.load(tmp_path / "m.demur").info()["new"]["count"] == 2


def test_training_images_are_found_only_where_the_model_was_saved(train, tmp_path, monkeypatch):
    model, known = shutil.copy(train(), tmp_path / "renamed.demur"), tmp_path / "known"
    monkeypatch.chdir(write_classes(known, 5, seed=3))
    assert examples_in_report(model, tmp_path) == 3
    assert "knn" in demur.evaluate(model, known, chequered(4, seed=5), score="knn").scores

    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "another machine"))
    assert examples_in_report(model, tmp_path) == 0
    assert "not found on this machine" in (tmp_path / "why.html").read_text()
    with pytest.raises(DemurError, match="give fit="):
        demur.evaluate(model, known, score="knn")


def test_an_image_that_was_replaced_is_not_shown(train):
    files = ExampleFiles(demur.load(train()).state)
    paths = files.state.examples.paths
    shutil.copy(paths[1], paths[0])
    assert files.source(0) is None and str(files.source(1)) == paths[1]


def test_images_inside_a_file_are_found(weights, tmp_path):
    images, labels = tinted(10)
    np.savez(tmp_path / "x.npz", images=images, labels=labels)
    demur.train(tmp_path / "x.npz", tmp_path / "m", backbone=weights, near_copies=False)
    assert np.array_equal(ExampleFiles(demur.load(tmp_path / "m").state).source(7), images[7])


def test_pictures_travel_until_the_model_is_shared(train, tmp_path, monkeypatch):
    model = train(pictures=True)
    assert {b"jane-doe", b"\x89PNG"} <= set(shown_by(model))
    demur.share(model).save("copy.demur")
    assert shown_by(tmp_path / "copy.demur") == []
    assert examples_in_report("copy.demur", tmp_path) == 3
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "another machine"))
    shutil.rmtree("ward-7")
    assert examples_in_report(model, tmp_path) == 3


def test_a_one_class_model_does_not_take_its_folders_name(weights, tmp_path):
    good = write_images(tmp_path / "acme", tinted(25, 1)[0])
    demur.train(good, tmp_path / "m", backbone=weights, one_class=True)
    assert shown_by(tmp_path / "m") == []
