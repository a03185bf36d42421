"""Which images to label next: those that stand best for the ones that no label covers yet.

This is greedy facility location. An image is covered as far as it is similar to a labelled or
chosen one, and each step takes the image that adds most to the weighted cover of all. Then each
choice moves to the best place among the images that it covers.
"""

from collections.abc import Sequence

import numpy as np

from demur.features.neighbours import nearest
from demur.labelling.quick_model import (
    USUAL_TEMPERATURE,
    fit_discriminant,
    probabilities_by,
    reduced,
)
from demur.labelling.table import REFUSED

# Tuned on the training parts of the six sets in docs/results.md (benchmarks/labelling.py).
_SHARPNESS, _PASSES = 2, 2
_LEAST_DOUBT = 0.05  # so that images of which the model is sure still count a little

_MOST_COMPARED, _MOST_FROM_A_SAMPLE = 2000, 500  # these bound time and memory
# What a person takes in at a glance, and names before the model is asked again.
_USUAL_GROUP, _LARGEST_GROUP, _MOST_CENTRES, _GROUPS_A_ROUND = 10, 18, 32, 8

Names = Sequence[str | None]  # for each image: a class, REFUSED or no label


def rows_to_label(vectors: np.ndarray, names: Names, count: int) -> np.ndarray:
    return _chosen(reduced(vectors), _weights(vectors, names), _is_open(names), count)


def groups_to_label(vectors: np.ndarray, names: Names) -> list[np.ndarray]:
    """The images to label next, each followed by the unlabelled ones that lie nearest to it."""
    points, is_open = reduced(vectors), _is_open(names)
    rows = np.flatnonzero(is_open)
    count = min(_MOST_CENTRES, 1 + len(rows) // _USUAL_GROUP)
    centres = _chosen(points, _weights(vectors, names), is_open, count)
    owners, distances = (one[:, 0] for one in nearest(points[rows], points[centres], 1))
    order = np.argsort(distances, kind="stable")
    groups = (rows[order[owners[order] == index]] for index in range(len(centres)))
    return [group[:_LARGEST_GROUP] for group in groups if len(group)][:_GROUPS_A_ROUND]


def _is_open(names: Names) -> np.ndarray:
    return np.array([name is None for name in names])


def _weights(vectors: np.ndarray, names: Names) -> np.ndarray:
    """An image counts more if the labels leave it in doubt, or it is like a class that has few."""
    rows = [row for row, name in enumerate(names) if name not in (None, REFUSED)]
    numbers: dict[str | None, int] = {}
    labels = np.array([numbers.setdefault(names[row], len(numbers)) for row in rows])
    if len(numbers) < 2:
        return np.ones(len(names))
    fitted = fit_discriminant(vectors[rows], labels, len(numbers))
    probabilities = probabilities_by(fitted, vectors, USUAL_TEMPERATURE)
    doubt = 1 - probabilities.max(axis=1) + _LEAST_DOUBT
    return doubt * (probabilities @ (1 / np.bincount(labels)))


def _chosen(points: np.ndarray, weights: np.ndarray, is_open: np.ndarray, count: int) -> np.ndarray:
    is_open, chosen = is_open.copy(), list[int]()
    while len(chosen) < count and is_open.any():
        random = np.random.default_rng(int(is_open.sum()))  # each round sees another sample
        rows = np.sort(random.permutation(np.flatnonzero(is_open))[:_MOST_COMPARED])
        cover = np.zeros(len(rows), np.float32)
        if not is_open.all():
            cover = np.exp(-_SHARPNESS * nearest(points[rows], points[~is_open], 1).distances[:, 0])
        similarity = np.exp(_SHARPNESS * (points[rows] @ points[rows].T - 1))
        own = weights[rows] / similarity.sum(axis=1)  # so that a common kind does not take all
        wanted = min(count - len(chosen), len(rows), _MOST_FROM_A_SAMPLE)
        first = greedy_cover(similarity, own, cover, wanted)
        found = rows[_recentred(similarity, own, cover, first)]
        chosen += found.tolist()
        is_open[found] = False
    return np.array(chosen, int)


def greedy_cover(
    similarity: np.ndarray, weights: np.ndarray, cover: np.ndarray, count: int
) -> list[int]:
    """`similarity` is symmetric. A step recomputes only the images whose cover it has raised."""

    def gains_from(rows: np.ndarray | slice, cover: np.ndarray) -> np.ndarray:
        return weights[rows] @ np.maximum(similarity[rows] - cover[rows, None], 0)

    gains, chosen = gains_from(slice(None), cover), []
    for _ in range(count):
        chosen.append(best := int(gains.argmax()))
        raised, new = np.flatnonzero(similarity[best] > cover), np.maximum(cover, similarity[best])
        gains += gains_from(raised, new) - gains_from(raised, cover)
        gains[best], cover = -np.inf, new
    return chosen


def _recentred(
    similarity: np.ndarray, weights: np.ndarray, cover: np.ndarray, first: list[int]
) -> np.ndarray:
    """The early choices stand between kinds that later ones cover."""
    chosen = np.array(first)
    for place in list(range(len(chosen))) * _PASSES:
        others = np.delete(chosen, place)
        rest = np.maximum(cover, similarity[others].max(axis=0, initial=0))
        near = np.setdiff1d(np.flatnonzero(similarity[chosen[place]] > rest), others)
        if len(near):
            chosen[place] = near[(np.maximum(similarity[near] - rest, 0) @ weights).argmax()]
    return chosen
