import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import TINY, chequered, scores_of, tinted, write_classes

import demur
from demur import DemurError


def test_figures_follow_from_the_predictions(model, photos):
    near = tinted(10, 6, seed=2)[0]
    figures = demur.evaluate(model, known=photos, unknown={"near": near})
    known, unknown = model.predict(photos / "test"), model.predict(near)
    truth = [0] * len(known) + [1] * len(unknown)
    assert figures.unknown.near.auroc == pytest.approx(
        roc_auc_score(truth, scores_of(known + unknown))
    )
    assert figures["unknown"]["near"]["caught"] == np.mean([row.unknown for row in unknown])
    assert figures["false_alarm_rate"] == np.mean([row.unknown for row in known])
    assert figures["accuracy"] == np.mean([f"/{row.best_guess}/" in row.path for row in known])


def test_classes_match_by_name_and_strangers_are_reported(model, photos, others, tmp_path):
    shutil.copytree(photos / "test/red", tmp_path / "red")
    shutil.copytree(others, tmp_path / "chequered")
    figures = demur.evaluate(model, tmp_path)
    assert (figures["accuracy"], figures["known_images"]) == (1, 20)
    assert figures["classes_not_in_model"] == {"chequered": {"images": 30, "caught": 1}}
    with pytest.raises(DemurError, match="match by name"):
        demur.evaluate(model, tinted(3))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_another_score_gets_the_figures_of_a_model_trained_with_it(photos, weights, is_frozen):
    options, near = (
        {"backbone": weights, "quiet": True} if is_frozen else TINY,
        tinted(10, 6, seed=2)[0],
    )
    refitted = demur.evaluate(demur.train(photos, **options), photos, {"n": near}, score="knn")
    direct = demur.evaluate(demur.train(photos, score="knn", **options), photos, {"n": near})
    assert refitted["scores"]["knn"]["n"] == pytest.approx(direct["unknown"]["n"])


def test_all_scores(model, frozen_file, photos, others):
    for one in (model, frozen_file):
        scores = demur.evaluate(one, photos, [others], score="all")["scores"]
        assert {"msp", "augment-entropy", "gram", "odin-search", "vim"} <= scores.keys()
        assert "final" not in scores
        assert scores["mahalanobis"]["others"]["auroc"] > 0.95


def test_training_data_that_moved_is_asked_for(tmp_path, photos, others):
    model = demur.train(write_classes(tmp_path / "a", 20), **{**TINY, "epochs": 1})
    moved = (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(DemurError, match="give fit="):
        demur.evaluate(model, photos, others, score="knn")
    assert list(demur.evaluate(model, photos, others, score="knn", fit=moved)["scores"]) == ["knn"]


def dimmed(per_class, seed):
    images, labels = tinted(per_class, seed=seed)
    return (images * 0.6).astype(np.uint8), labels, ["blue", "green", "red"]


def test_calibrating_for_a_new_camera_restores_the_rate(model):
    calibrated = demur.calibrate(model, dimmed(100, 1), false_alarm=0.1)
    before, after = (demur.evaluate(one, dimmed(150, 2)) for one in (model, calibrated))
    assert before["false_alarm_rate"] > 0.3
    assert after["false_alarm_rate"] == pytest.approx(0.1, abs=0.05)
    assert calibrated.state.temperature != model.state.temperature
    assert calibrated.predict(chequered(1))[0].score == model.predict(chequered(1))[0].score


def test_calibration_options_survive_saving(model, tmp_path):
    usual = demur.calibrate(model, dimmed(70, 1), per_class=True)
    demur.calibrate(model, dimmed(70, 1), per_class=True, confidence=0.95).save(tmp_path / "m")
    careful = demur.load(tmp_path / "m").threshold
    assert all(careful[name] > usual.threshold[name] for name in model.classes)


def test_calibration_refuses_too_few_and_training_images(model, frozen_file, photos):
    with pytest.raises(DemurError, match="at least 59"):
        demur.calibrate(model, dimmed(10, 1), confidence=0.95)
    with pytest.raises(DemurError, match="for each predicted class"):
        demur.calibrate(model, dimmed(10, 1), per_class=True)
    with pytest.raises(DemurError, match="has 0 that can serve"):
        demur.calibrate(frozen_file, photos / "train")
    with pytest.raises(DemurError, match="no val/"):
        demur.calibrate(model, photos)
