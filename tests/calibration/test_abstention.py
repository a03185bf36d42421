import json

import numpy as np
import pytest
import torch
from support import overlapping, tinted

import demur
from demur import DemurError
from demur.calibration import abstention
from demur.calibration.abstention import LabelSets


def test_the_error_bound_holds_with_its_confidence_and_still_answers():
    """Confidence is uniform from 0.6 to 1 and honest, so a cut at c has the error (1 - c)/2."""
    random, cuts = np.random.default_rng(0), []
    for _ in range(400):
        confidences = random.uniform(0.6, 1, 800)
        is_wrong = random.random(800) > confidences
        cuts.append(abstention.least_confidence(confidences, is_wrong, 0.1, 0.9))
    assert np.mean(np.array(cuts) < 0.8) <= 0.1
    assert np.median(cuts) < 0.9


def test_the_least_number_of_right_answers_is_just_enough():
    assert abstention.answers_needed(0.02, 0.9) == 114  # 0.98^113 = 0.102, 0.98^114 = 0.09995
    for count, answers in ((113, False), (114, True)):
        cut = abstention.least_confidence(
            np.linspace(0.5, 1, count), np.zeros(count, bool), 0.02, 0.9
        )
        assert (cut <= 1) == answers


def test_label_sets_are_mapies_with_the_best_guess_added():
    from mapie.classification import SplitConformalClassifier
    from sklearn.datasets import make_classification
    from sklearn.linear_model import LogisticRegression

    points, labels = make_classification(900, n_informative=6, n_classes=4, random_state=0)
    fitted = LogisticRegression().fit(points[:300], labels[:300])
    held, new = slice(300, 499), slice(499, None)
    theirs = SplitConformalClassifier(fitted, confidence_level=0.9, conformity_score="lac")
    expected = theirs.conformalize(points[held], labels[held]).predict_set(points[new])[1][:, :, 0]
    expected[np.arange(401), fitted.predict(points[new])] = True

    of_true_class = fitted.predict_proba(points[held])[np.arange(199), labels[held]]
    ours = LabelSets(0.9, abstention.least_probability(of_true_class, 0.9))
    found = ours(torch.from_numpy(fitted.predict_proba(points[new]))).numpy()
    # MAPIE's quantile may lie one calibration image further out.
    assert not (found & ~expected).any() and (found != expected).mean() < 0.01


def test_a_model_hands_the_doubtful_images_to_a_person(run, careful_file, tmp_path):
    images, labels = overlapping(60, seed=1)
    figures = demur.evaluate(careful_file, (images, labels))
    assert figures.accuracy < 0.9 and figures.error_rate <= 0.08 and figures.answered > 0.5
    assert figures.coverage > 0.88 and 1 < figures.label_set_size < 2

    np.savez(tmp_path / "x.npz", images=images)
    _, out, err = run("predict", careful_file, tmp_path / "x.npz", "--format", "jsonl")
    rows = [json.loads(line) for line in out.splitlines()]
    unsure = [row for row in rows if row["unsure"]]
    assert {(row["label"], row["unknown"]) for row in unsure} == {(None, False)}
    assert f"{len(unsure)} more are unsure" in err
    assert "(unsure)" in run("predict", careful_file, tmp_path / "x.npz")[1]
    assert "will go to a person" in run("info", careful_file)[1]


def test_too_few_images_are_told_how_many_it_takes(model, weights):
    with pytest.raises(DemurError, match="needs at least 120"):
        demur.train(tinted(20), backbone=weights, max_error=0.02)
    with pytest.raises(DemurError, match="needs at least 120"):
        demur.calibrate(model, (*tinted(20, seed=3), model.classes), max_error=0.02)


def test_calibrate_adds_the_promises_and_without_labels_sets_the_threshold_alone(model):
    images, labels = tinted(30, seed=3)
    labelled = demur.calibrate(model, (images, labels, model.classes), max_error=0.1, coverage=0.9)
    assert labelled._gives == ("unsure", "label_set")
    unlabelled = demur.calibrate(model, images)
    assert unlabelled.threshold == labelled.threshold != model.threshold
    assert unlabelled.state.temperature == model.state.temperature
    with pytest.raises(DemurError, match="need labelled images"):
        demur.calibrate(model, images, coverage=0.9)
