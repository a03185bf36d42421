"""demur as a scikit-learn classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d

from demur.api.train import train
from demur.base.errors import DemurError, UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.datasets.unlabelled import every_file
from demur.images.arrays import is_array
from demur.runtime.verdicts import Prediction


class DemurClassifier(ClassifierMixin, BaseEstimator):
    """`X` is N paths or PIL images, or an array of images: NHW, NHWC or NCHW.

    Args:
        recipe, backbone, false_alarm, epochs, seed, device, quiet: as for `demur.train`.
        unknown_label: what `predict` answers for an unknown or unsure image. With None it gives
            the best guess, so that accuracy means what it does for other classifiers.
        options: any further options of `demur.train`.

    Attributes:
        classes_: the labels, (classes,), as they were given to `fit`.
        model_: the `demur.Model`, to save, export or evaluate.
    """

    def __init__(
        self,
        *,
        recipe: str = "auto",
        backbone: Any = None,
        false_alarm: float = 0.05,
        epochs: int | None = None,
        seed: int = 0,
        device: str = "auto",
        quiet: bool = True,
        unknown_label: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.recipe, self.backbone, self.false_alarm = recipe, backbone, false_alarm
        self.epochs, self.seed, self.device, self.quiet = epochs, seed, device, quiet
        self.unknown_label, self.options = unknown_label, options

    def fit(self, X: Any, y: Any, groups: Any = None) -> "DemurClassifier":
        """Images that share a value of `groups`, (N,), stay on one side of every split."""
        labels, positions = np.unique(_checked_labels(y), return_inverse=True)
        if self.unknown_label is not None and self.unknown_label in labels.tolist():
            raise DemurError(f"unknown_label={self.unknown_label!r} is one of the classes.")
        names = [str(label) for label in labels]
        groups = None if groups is None else [str(group) for group in groups]
        dataset = Dataset.of("images", _images(X).items, positions, names, groups)
        settings = self.get_params()
        del settings["unknown_label"], settings["options"]
        self.model_ = train(dataset, **{**settings, **(self.options or {})})
        # A class with no readable image is not in the model.
        self.classes_ = labels[[dataset.classes.index(name) for name in self.model_.classes]]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A label for each image, (N,)."""
        rows = self._predictions(X)
        guesses = self.classes_[[self.model_.classes.index(str(row.best_guess)) for row in rows]]
        if self.unknown_label is None:
            return guesses
        unknown = np.asarray(self.unknown_label)
        if (unknown.dtype.kind == "U") != (guesses.dtype.kind == "U"):
            guesses, unknown = guesses.astype(object), unknown.astype(object)
        return np.where([row.label is None for row in rows], unknown, guesses)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. `unknown_label` may be of another type than the classes."""
        is_right = self.predict(X).astype(object) == column_or_1d(y).astype(object)
        return float(np.average(is_right, weights=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, classes), in the order of `classes_`."""
        check_is_fitted(self)
        return self.model_.predict_proba(_images(X))

    def score_samples(self, X: Any) -> np.ndarray:
        """(N,). The score, negated: in scikit-learn's detectors, outliers score low."""
        return -np.array([row.score for row in self._predictions(X)])

    def _predictions(self, X: Any) -> list[Prediction]:
        check_is_fitted(self)
        rows = self.model_.predict(_images(X))
        for row in rows:
            if row.error:
                raise UnreadableImageError(f"Cannot read {row.path}: {row.error}.")
        return rows


def _checked_labels(y: Any) -> np.ndarray:
    labels = column_or_1d(y, warn=True)
    is_uniform = len({isinstance(label, str) for label in labels}) == 1
    try:
        with np.errstate(invalid="ignore"):
            kind = type_of_target(np.array(labels.tolist())) if is_uniform else "unknown"
    except (ValueError, TypeError):
        kind = "unknown"
    if kind not in ("binary", "multiclass"):
        raise DemurError(
            "The labels must be all names or all whole numbers, with none missing. These are "
            + ("continuous values." if kind == "continuous" else "mixed, or hold None or NaN.")
        )
    return labels


def _images(X: Any) -> Dataset:
    """scikit-learn hands paths on as an array, perhaps of one column, or as a pandas column."""
    X = X.to_numpy() if hasattr(X, "to_numpy") else X
    holds_objects = isinstance(X, np.ndarray) and X.dtype.kind in "OU"
    if holds_objects:
        X = column_or_1d(X.reshape(-1) if X.shape[1:] == (1,) else X).tolist()
    return every_file(X if is_array(X) else list(X))
