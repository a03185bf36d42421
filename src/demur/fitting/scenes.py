"""Shots of one scene from other places, which are no near copies but vouch for each other too.

A backbone sees framing before it sees which shelf this is. With each class's mean and the usual
differences within classes taken away, what two shots still share is their own.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.calibration.splits import spread_sample
from demur.features.near_duplicates import is_look, members
from demur.features.neighbours import blocks, cosine
from demur.scores.discriminant import Discriminant

# That an image is so like another of its class, were they as unrelated as two classes are; where
# half of the images are in scenes. Set on the training parts of the six sets in docs/results.md.
_CHANCE = 0.02
_MOST_OPPOSITE = 0.1  # pairs, for each that is as close
_MOST_SAMPLED = 2000

Tree = tuple[np.ndarray, np.ndarray]  # rows of one class, and their linkage matrix


def scenes_in(descriptions: Sequence[Tensor], labels: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """A number for each image, shared by those of one class and scene. Each description is images
    x features. Images of different classes show what likeness chance gives.

    Where nearly every image has other shots, a fainter likeness is enough to show one more. Near
    copies, which share a number in `copies`, say nothing of that.
    """
    scene, labels = np.arange(len(labels)), np.unique(labels, return_inverse=True)[1]
    if not labels.any():
        return scene
    classes = torch.from_numpy(labels).to(descriptions[0].device)
    discriminants = [Discriminant() for _ in descriptions]
    for discriminant, points in zip(discriminants, descriptions, strict=True):
        discriminant.fit(points, classes, int(labels.max()) + 1)

    def own_part(rows: np.ndarray) -> Tensor:
        each = zip(discriminants, descriptions, strict=True)
        parts = [normalize(one.residuals(points[rows], classes[rows])) for one, points in each]
        return normalize(torch.cat(parts, dim=1))

    sample = spread_sample(labels, _MOST_SAMPLED)
    apart, is_same = _distances(own_part(sample)), _pairs(labels[sample, None] == labels[sample])

    def reaches(odds: float) -> np.ndarray:
        chance = _CHANCE * odds / (1 + _CHANCE * (odds - 1))
        return np.quantile(apart[~is_same], chance / np.bincount(labels))

    if not _has_scenes(apart[is_same], np.median(reaches(1))):
        return scene
    trees = [tree for rows in members(labels) for tree in _trees(rows, own_part(rows))]
    scene = _cut(trees, reaches(1), labels, scene)
    return _cut(trees, reaches(max(1, _odds_of_company(scene, copies))), labels, scene)


def _trees(rows: np.ndarray, points: Tensor) -> Iterator[Tree]:
    """By the mean distance: single links would chain right across a class."""
    from scipy.cluster.hierarchy import linkage

    for block in blocks(points, cuts=1):
        if len(block) > 1:
            yield rows[block], linkage(_distances(points[block]), "average")


def _cut(
    trees: list[Tree], reaches: np.ndarray, labels: np.ndarray, narrower: np.ndarray
) -> np.ndarray:
    """The first row of each image's cluster; or, where that is a look, of its `narrower` one."""
    from scipy.cluster.hierarchy import fcluster

    scene = np.arange(len(labels))
    for rows, tree in trees:
        found = fcluster(tree, reaches[labels[rows[0]]], "distance")
        first, number = np.unique(found, return_index=True, return_inverse=True)[1:]
        scene[rows] = rows[first][number]
    return np.where(is_look(scene, labels), narrower, scene)


def _odds_of_company(scene: np.ndarray, copies: np.ndarray) -> float:
    sizes = np.bincount(scene[np.unique(copies, return_index=True)[1]])
    return float(sizes[sizes > 1].sum() / (1 + (sizes == 1).sum()))


def _has_scenes(within_classes: np.ndarray, reach: float) -> bool:
    """Where a class varies in few ways, chance gives close pairs too, but also opposite ones."""
    if not len(close := within_classes[within_classes < reach]):
        return False
    opposite = int((2 - within_classes < np.median(close)).sum())
    return opposite < _MOST_OPPOSITE * len(close) / 2


def _distances(points: Tensor) -> np.ndarray:
    return _pairs(cosine(points, points).cpu().numpy())


def _pairs(square: np.ndarray) -> np.ndarray:
    return square[np.triu_indices(len(square), 1)]
