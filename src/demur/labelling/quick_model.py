"""A classifier that is fitted again after every label, in a fraction of a second."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.base.directions import main_directions
from demur.calibration.splits import spread_sample
from demur.calibration.temperature import fit_temperature
from demur.features.neighbours import as_points, nearest_within
from demur.scores.discriminant import Discriminant

_FOLDS = 5
_SUSPECT_ODDS = 5  # of another class against the label; at 1, every hard image is a suspect
_DIRECTIONS = 64  # for choosing what to label, 16 to 64 did alike
_MOST_FITTED = 1000  # bounds the time
USUAL_TEMPERATURE = 0.3  # until labels can be held out; class means lie about 2 apart

Examples = tuple[np.ndarray, np.ndarray]  # vectors and labels


@dataclass(frozen=True, eq=False)
class QuickModel:
    discriminant: Discriminant
    temperature: float
    labels: np.ndarray
    held_out: np.ndarray  # (labels, classes): probabilities by a fit without that image
    is_tested: np.ndarray  # not where that fit lacked the image's class

    @classmethod
    def fit(cls, given: Examples, classes: int, known: Examples | None = None) -> "QuickModel":
        """`known` images, those of a model to teach, take part in every fit and in no test."""
        vectors, labels = given
        points, targets = vectors, labels
        if known is not None:
            points, targets = np.vstack([vectors, known[0]]), np.append(labels, known[1])
        folds = np.pad(_folds(vectors, labels), (0, len(targets) - len(labels)), constant_values=-1)
        logits, is_tested = torch.zeros(len(labels), classes), np.zeros(len(labels), bool)
        for fold in range(_FOLDS):
            rest, own = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            own = own[np.isin(labels[own], targets[rest])]
            if len(own) and len(np.unique(targets[rest])) > 1:
                fitted = fit_discriminant(points[rest], targets[rest], classes)
                logits[own], is_tested[own] = _logits(fitted, vectors[own]), True
        temperature = USUAL_TEMPERATURE
        if is_tested.any():
            temperature = fit_temperature(logits[is_tested], torch.from_numpy(labels[is_tested]))
        held_out = (logits / temperature).softmax(dim=1).numpy()
        whole = fit_discriminant(points, targets, classes)
        return cls(whole, temperature, labels, held_out, is_tested)

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return probabilities_by(self.discriminant, vectors, self.temperature)

    @property
    def suspects(self) -> np.ndarray:
        """Positions of the labels that the others contradict, the least likely first."""
        own = self.held_out[np.arange(len(self.labels)), self.labels]
        wrong = np.flatnonzero(self.is_tested & (self.held_out.max(axis=1) > _SUSPECT_ODDS * own))
        return wrong[np.argsort(own[wrong], kind="stable")]

    @property
    def accuracy(self) -> float | None:
        is_right = (self.held_out.argmax(axis=1) == self.labels)[self.is_tested]
        return float(is_right.mean()) if len(is_right) else None


def fit_discriminant(vectors: np.ndarray, labels: np.ndarray, classes: int) -> Discriminant:
    rows, fitted = spread_sample(labels, _MOST_FITTED), Discriminant()
    fitted.fit(as_points(vectors[rows]), torch.from_numpy(labels[rows]), classes)
    return fitted


def probabilities_by(fitted: Discriminant, vectors: np.ndarray, temperature: float) -> np.ndarray:
    return (_logits(fitted, vectors) / temperature).softmax(dim=1).numpy()


def reduced(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors along the directions in which these images differ."""
    points = as_points(vectors - vectors.mean(axis=0))
    return normalize(points @ main_directions(points, _DIRECTIONS)[1]).numpy()


def _logits(discriminant: Discriminant, vectors: np.ndarray) -> Tensor:
    return -discriminant.spans(as_points(vectors))


def _folds(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each image shares a fold with its nearest neighbour. Images that were named together are
    alike, and may be near copies; they would vouch for each other."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(labels)
    if count < 2:
        return np.zeros(count, int)
    pairs = np.arange(count), nearest_within(reduced(vectors), 1).rows[:, 0]
    units = connected_components(coo_array((np.ones(count), pairs), (count, count)))[1]
    by_class = np.argsort(labels[np.unique(units, return_index=True)[1]], kind="stable")
    return np.argsort(by_class)[units] % _FOLDS
