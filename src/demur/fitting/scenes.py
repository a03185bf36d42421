"""Shots of one scene from other places, which are no near copies but vouch for each other too.

A backbone sees framing before it sees which shelf this is. With each class's mean and the usual
differences within classes taken away, what two shots still share is their own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.calibration.splits import spread_sample
from demur.features.near_duplicates import is_look, members
from demur.features.neighbours import blocks, cosine
from demur.scores.discriminant import Discriminant

# That an image is so like another of its class, were they as unrelated as two classes are.
# Set on the training parts of the six sets in docs/results.md.
_CHANCE = 0.02
_MOST_OPPOSITE = 0.1  # pairs, for each that is as close
_MOST_SAMPLED = 2000


def scenes_in(descriptions: Sequence[Tensor], labels: np.ndarray) -> np.ndarray:
    """A number for each image, shared by those of one class and scene. Each description is images
    x features. Images of different classes show what likeness chance gives."""
    from scipy.cluster.hierarchy import fcluster, linkage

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
    reaches = np.quantile(apart[~is_same], _CHANCE / np.bincount(labels))
    if not _has_scenes(apart[is_same], np.median(reaches)):
        return scene
    for in_class, reach in zip(members(labels), reaches, strict=True):
        points = own_part(in_class)
        for block in blocks(points, cuts=1):
            if len(block) > 1:
                # By the mean distance: single links would chain right across a class.
                tree = linkage(_distances(points[block]), "average")
                found = fcluster(tree, reach, "distance")
                first, number = np.unique(found, return_index=True, return_inverse=True)[1:]
                scene[in_class[block]] = in_class[block][first][number]
    return np.where(is_look(scene, labels), np.arange(len(labels)), scene)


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
