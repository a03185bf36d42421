"""Training images that deserve a second look."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from demur.datasets.store import DecodedImages
from demur.fitting.cross_fit import CrossFit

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


def find_suspects(images: DecodedImages, cross_fit: CrossFit) -> Suspects:
    """Each image is judged by a head that was fitted without it."""
    scores, logits = cross_fit.tune(*cross_fit.final.detectors)
    probabilities = (logits / cross_fit.temperature(logits)).softmax(dim=1)
    doubt = (1 - probabilities.gather(1, cross_fit.labels[:, None])[:, 0]) * cross_fit.learnable
    sure, guess = probabilities.max(dim=1)
    doubt = doubt * (guess != cross_fit.labels)
    doubted = _highest(doubt)[: int((doubt >= _LEAST_DOUBT).sum())]
    mislabelled = [(row, int(guess[row]), float(sure[row])) for row in doubted]
    return Suspects(images, conflicting_copies(images), mislabelled, _highest(scores)[:MOST_LISTED])


def _highest(values: torch.Tensor) -> list[int]:
    return np.argsort(-values.cpu().numpy(), kind="stable").tolist()
