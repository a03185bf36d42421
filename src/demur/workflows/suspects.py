"""Training images that deserve a second look."""

from dataclasses import dataclass

import numpy as np
import torch

from demur.data import splits
from demur.data.store import Store
from demur.scores.mahalanobis import Mahalanobis
from demur.scores.outputs import Needs, Outputs
from demur.workflows.cross_fitting import CrossFit
from demur.workflows.trained import Trained

MOST_LISTED = 12
_LEAST_DOUBT = 0.8  # that the given label is wrong


@dataclass(frozen=True)
class Suspects:
    """Rows of the store, the most suspect first."""

    conflicts: list[list[int]]
    mislabelled: list[tuple[int, int, float]]  # with the likelier class, and its probability
    out_of_place: list[int]


def conflicting_copies(store: Store) -> list[list[int]]:
    copies: dict[bytes, list[int]] = {}
    for row, key in enumerate(store.keys):
        copies.setdefault(key, []).append(row)
    return [rows for rows in copies.values() if len(set(store.labels[rows])) > 1]


def refit(trained: Trained, store: Store, order: str, seed: int) -> CrossFit:
    """A head and a distance on the model's features, cross-fitted in folds of this order."""
    parts, extractor = trained.model.parts, trained.extractor
    seen = extractor.all(store, Needs(), "Extracting features")
    outputs = Outputs.of(seen.logits, seen.unit_features)
    makers = {"distance": lambda: Mahalanobis(parts.setup)}
    folds = splits.folds(store, order, seed)
    return CrossFit(outputs, extractor.labels(store.labels), folds, len(parts.classes), makers)


def find_suspects(trained: Trained, store: Store, seed: int) -> Suspects:
    """Each image is judged by a head that was fitted without it."""
    cross_fit = trained.cross_fit or refit(trained, store, "random", seed)
    scorer, scored = cross_fit.calibrate(next(iter(cross_fit.final.detectors)), 0.5)
    probabilities = (scored.logits / scorer.temperature).softmax(dim=1)
    doubt = (1 - probabilities.gather(1, cross_fit.labels[:, None])[:, 0]) * cross_fit.learnable
    sure, guess = probabilities.max(dim=1)
    doubt = doubt * (guess != cross_fit.labels)
    doubted = [row for row in _highest(doubt) if doubt[row] >= _LEAST_DOUBT]
    mislabelled = [(row, int(guess[row]), float(sure[row])) for row in doubted]
    return Suspects(conflicting_copies(store), mislabelled, _highest(scored.scores))


def _highest(values: torch.Tensor) -> list[int]:
    return np.argsort(-values.cpu().numpy(), kind="stable")[:MOST_LISTED].tolist()
