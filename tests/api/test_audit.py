import shutil

import numpy as np
import pytest
from support import TINY, chequered, tinted, write_classes, write_images

import demur
from demur.fitting.cross_fit import CrossFit


def test_planted_faults_are_found(tmp_path, weights):
    write_classes(tmp_path, 40, ("blue", "green", "red", "yellow"))
    write_images(tmp_path / "red too", tinted(40, seed=6)[0][80:])
    (tmp_path / "green/3.png").rename(tmp_path / "blue/misfiled.png")
    shutil.copy(tmp_path / "red/5.png", tmp_path / "red too/copy.png")
    write_images(tmp_path / "yellow/stray", chequered(1))
    figures = demur.audit(tmp_path, backbone=weights, wear=False, quiet=True)
    classes = figures["classes"]
    assert classes["red too"]["mistaken_for"] == "red"
    assert classes["red too"]["auroc"] + 0.2 < classes["yellow"]["auroc"]
    assert figures["auroc"] == pytest.approx(np.mean([one["auroc"] for one in classes.values()]))
    assert [[copy["label"] for copy in copies] for copies in figures["conflicts"]] == [
        ["red", "red too"]
    ]
    assert figures["mislabelled"][0]["path"].endswith("misfiled.png")
    assert figures["mislabelled"][0]["looks_like"] == "green"
    assert figures["out_of_place"][0]["path"].endswith("stray/0.png")
    assert figures["corruptions"]["dim light"] > figures["corruptions"]["unchanged"] + 0.2
    assert figures["warnings"] == []
    advice = " ".join(figures["advice"])
    assert "'red too' would pass as 'red'" in advice and "labels look wrong" in advice
    assert "'yellow' would pass" not in advice


def test_runs_of_near_copies_are_warned_of(weights):
    images, labels = tinted(10)
    bursts = images.repeat(8, 0) + np.random.default_rng(0).normal(0, 1, (240, 16, 16, 3))
    figures = demur.audit(
        (bursts.clip(0, 255).astype(np.uint8), labels.repeat(8)),
        backbone=weights,
        near_copies=False,
    )
    assert figures["folds"]["ordered"] > 0.3
    assert "--folds group" in figures["warnings"][0]


def test_a_small_val_folder_does_not_stop_it(tmp_path, weights):
    write_classes(tmp_path / "train", 20), write_classes(tmp_path / "val", 7, seed=1)
    assert list(demur.audit(tmp_path, backbone=weights)["classes"]) == ["blue", "green", "red"]


def test_it_cross_fits_once_for_each_class_and_twice_more(weights, monkeypatch):
    fits, fit = [], CrossFit.__init__
    monkeypatch.setattr(CrossFit, "__init__", lambda *given: fits.append(1) or fit(*given))
    demur.audit(tinted(20, 4), backbone=weights, quiet=True)
    assert len(fits) == 4 + 2


def test_features_are_extracted_once(weights, extracted, tmp_path):
    figures = demur.audit(tinted(30, 4), backbone=weights, cache=False, report=tmp_path / "r.html")
    assert sum(extracted) == 120 + 3 * figures["corruption_images"]


def test_a_trained_network_is_audited_on_a_stated_sample():
    figures = demur.audit(tinted(30, 4), most_classes=2, **TINY)
    assert (len(figures["classes"]), figures["sampled"]) == (2, True)
    assert "2 classes, a sample of the 4" in figures["verdict"]
