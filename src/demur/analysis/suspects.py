"""Training images that deserve a second look."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from demur.data import splits
from demur.data.store import DecodedImages
from demur.fitting.cross_fit import CrossFit, needs_of
from demur.fitting.detectors import makers_of
from demur.fitting.strategy import FitResult
from demur.scores.outputs import Needs, Outputs

MOST_LISTED = 12
_LEAST_DOUBT = 0.8  # that the given label is wrong


@dataclass(frozen=True)
class Suspects:
    """Rows of the images, the most suspect first."""

    images: DecodedImages
    conflicts: list[list[int]]
    mislabelled: list[tuple[int, int, float]]  # with the likelier class, and its probability
    out_of_place: list[int]

    def figures(self) -> dict[str, Any]:
        dataset = self.images.dataset

        def entry(row: int) -> dict[str, Any]:
            return {"path": dataset.path(row), "label": dataset.classes[self.images.labels[row]]}

        return {
            "conflicts": [[entry(row) for row in rows] for rows in self.conflicts],
            "mislabelled": [
                {**entry(row), "looks_like": dataset.classes[guess], "confidence": sure}
                for row, guess, sure in self.mislabelled
            ],
            "out_of_place": [entry(row) for row in self.out_of_place],
        }


def conflicting_copies(images: DecodedImages) -> list[list[int]]:
    copies: dict[bytes, list[int]] = {}
    for row, key in enumerate(images.keys):
        copies.setdefault(key, []).append(row)
    return [rows for rows in copies.values() if len(set(images.labels[rows])) > 1]


def cross_fit_again(whole: FitResult, images: DecodedImages, order: str) -> CrossFit:
    """In folds of this order: the model's own score, or else a distance on its features."""
    extractor, fitted = whole.extractor, whole.fitted
    makers = makers_of([fitted.score if fitted.cross_fit else "mahalanobis"], fitted.views)
    outputs = extractor.all(images, needs_of(makers), "Extracting features")
    head = fitted.cross_fit.final.head if fitted.cross_fit else None
    if fitted.cross_fit is None:
        plain = outputs.select(Needs())
        outputs = Outputs.of(plain.logits, plain.unit_features)
    labels = extractor.labels(images.labels)
    folds = splits.folds(images, order, whole.inputs.options.seed)
    return CrossFit(outputs, labels, folds, len(whole.inputs.classes), makers, head)


def find_suspects(whole: FitResult) -> Suspects:
    """Each image is judged by a head that was fitted without it."""
    images = whole.inputs.images
    cross_fit = whole.fitted.cross_fit or cross_fit_again(whole, images, "random")
    scores, logits = cross_fit.tune(*cross_fit.final.detectors)
    probabilities = (logits / cross_fit.temperature(logits)).softmax(dim=1)
    doubt = (1 - probabilities.gather(1, cross_fit.labels[:, None])[:, 0]) * cross_fit.learnable
    sure, guess = probabilities.max(dim=1)
    doubt = doubt * (guess != cross_fit.labels)
    doubted = [row for row in _highest(doubt) if doubt[row] >= _LEAST_DOUBT]
    mislabelled = [(row, int(guess[row]), float(sure[row])) for row in doubted]
    return Suspects(images, conflicting_copies(images), mislabelled, _highest(scores))


def _highest(values: torch.Tensor) -> list[int]:
    return np.argsort(-values.cpu().numpy(), kind="stable")[:MOST_LISTED].tolist()
