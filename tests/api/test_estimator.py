import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import get_tags
from support import chequered, scores_of, tinted

import demur
from demur import DemurClassifier, DemurError

IMAGES, LABELS = tinted(30)


@pytest.mark.parametrize("names", [[10, 2, -1], ["b10", "b2", "A"], [0.0, 2.0, 1.0]], ids=str)
def test_labels_come_back_as_they_were_given(weights, names):
    y = np.array(names)[LABELS]
    fitted = DemurClassifier(backbone=weights).fit(IMAGES, y)
    assert fitted.classes_.tolist() == sorted(names)
    assert np.array_equal(fitted.predict(IMAGES), y)
    assert np.array_equal(fitted.classes_[fitted.predict_proba(IMAGES).argmax(1)], y)


def test_it_is_cloned_cross_validated_and_searched(weights, photos):
    paths = np.array(sorted(map(str, (photos / "test").glob("*/*.png"))))
    y, estimator = [path.split("/")[-2] for path in paths], DemurClassifier(backbone=weights)
    assert clone(estimator).get_params() == estimator.get_params()
    assert cross_val_score(estimator, paths, y, cv=2, error_score="raise").tolist() == [1, 1]
    search = GridSearchCV(estimator, {"options": [{"score": "knn"}]}, cv=2).fit(IMAGES, LABELS)
    assert search.best_estimator_.model_.info()["score"] == "knn"


@pytest.mark.parametrize("unknown_label", [-1, "unknown"])
def test_outliers_score_low_and_can_get_a_label(weights, unknown_label):
    fitted = DemurClassifier(backbone=weights, unknown_label=unknown_label).fit(IMAGES, LABELS)
    both = np.concatenate([IMAGES[:1], chequered(1)])
    assert fitted.predict(both).tolist() == [0, unknown_label]
    assert np.array_equal(fitted.score_samples(both), -scores_of(fitted.model_.predict(both)))
    with pytest.raises(DemurError, match=r"Cannot read gone\.png"):
        fitted.predict(["gone.png"])


def test_a_word_for_unknown_beside_numbered_classes_is_cross_validated(weights):
    estimator = DemurClassifier(backbone=weights, unknown_label="unknown", false_alarm=0.3)
    scores = cross_val_score(estimator, IMAGES, LABELS, cv=2, error_score="raise")
    assert (scores > 0.5).all()
    fitted = estimator.fit(IMAGES, LABELS)
    assert fitted.score(chequered(2), np.array(["unknown", 0], object)) == 0.5
    assert get_tags(estimator).input_tags.three_d_array


@pytest.mark.parametrize(
    ("last", "cause"), [(0.5, "continuous"), (np.nan, "NaN"), (None, "None"), ("a", "mixed")]
)
def test_what_is_no_class_is_refused(last, cause):
    with pytest.raises(DemurError, match=cause):
        DemurClassifier().fit(IMAGES, np.array([*LABELS[1:].tolist(), last], object))


def test_wrong_calls_say_what_to_do():
    with pytest.raises(NotFittedError):
        DemurClassifier().predict(IMAGES)
    for labels in (LABELS, LABELS.tolist()):
        with pytest.raises(DemurError, match=r"demur.train\(\(X, y\)\)"):
            demur.train(IMAGES, labels)
