"""Unlabelled images and held-out known ones, mixed so that each can be judged by the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from demur.features.near_duplicates import RELATED, groups_within
from demur.features.neighbours import nearest
from demur.model.reference import HeldOut

_OF_NEAREST = 0.6
_FOREIGN_SHARE = 1 / 3
_SHAKE = 0.03  # a cosine distance that a small shift or change of light stays within
_SCORE_RANGE = (-3.0, 5.0)  # so that one wild image does not taint all its neighbours
_LEAST_IN_STRATUM = 5
_DAMPED_DIRECTIONS = 20
_MOST_SAMPLED = 2000


class Images(NamedTuple):
    features: np.ndarray  # (N, features), of length 1
    scores: np.ndarray
    guesses: np.ndarray


@dataclass(frozen=True, eq=False)
class Pool:
    """Each group of near copies is one point. The unlabelled points come first."""

    points: np.ndarray  # of length 1
    scores: np.ndarray  # in deviations of the known images' scores
    guesses: np.ndarray
    point_of: np.ndarray  # for each unlabelled image

    @classmethod
    def of(cls, unlabelled: Images, known: HeldOut, widening: float = 1) -> "Pool":
        reach = _near_duplicate_reach(known)
        # A foreign kind can be far tighter than any known class, and must not pass for one object.
        foreign_reach = min(reach, max(_FOREIGN_SHARE * reach, _SHAKE))
        reach *= widening
        is_foreign = unlabelled.scores > known.scores.max()
        point_of = groups_within(unlabelled.features, np.where(is_foreign, foreign_reach, reach))
        own = np.unique(point_of, return_index=True)[1]
        others = np.unique(groups_within(known.features, reach), return_index=True)[1]
        scores = np.concatenate([unlabelled.scores[own], known.scores[others]]).astype(np.float64)
        low, middle, high = np.quantile(scores[len(own) :], [0.16, 0.5, 0.84])
        spread = max((high - low) / 2, high - middle, 1e-12)
        return cls(
            _spread_out(np.concatenate([unlabelled.features[own], known.features[others]])),
            ((scores - middle) / spread).clip(*_SCORE_RANGE),
            np.concatenate([unlabelled.guesses[own], known.guesses[others]]),
            point_of,
        )

    @cached_property
    def size(self) -> int:
        """The number of unlabelled points."""
        return int(self.point_of.max()) + 1

    @cached_property
    def strata(self) -> np.ndarray:
        """Points are compared within their best guess, so that another mix of the known classes
        is no change. Classes with few known images share a stratum."""
        counts = np.bincount(self.guesses[self.size :], minlength=self.guesses.max() + 1)
        merged = np.where(counts[self.guesses] >= _LEAST_IN_STRATUM, self.guesses, -1)
        if (merged[self.size :] >= 0).all():
            merged[merged < 0] = counts.argmax()
        return np.unique(merged, return_inverse=True)[1]

    @cached_property
    def class_spread(self) -> float:
        """The usual distance between two known images of one class."""
        return _usual_distance(self.points[self.size :], self.guesses[self.size :])


def _near_duplicate_reach(known: HeldOut) -> float:
    """Nearer than distinct known images come to each other."""
    rows = np.unique(known.units, return_index=True)[1]
    distinct = known.features[rows]
    to_nearest = np.median(nearest(distinct, distinct, 1, are_same=True).distances)
    spread = _usual_distance(distinct, known.guesses[rows])
    return float(min(RELATED * spread, _OF_NEAREST * to_nearest))


def _usual_distance(points: np.ndarray, classes: np.ndarray) -> float:
    wide = points.astype(np.float32)
    distances, is_pair = 1 - wide @ wide.T, ~np.eye(len(points), dtype=bool)
    within = is_pair & (classes[:, None] == classes)
    return float(np.median(distances[within if within.any() else is_pair])) if len(wide) > 1 else 0


def _spread_out(features: np.ndarray) -> np.ndarray:
    """Centred, and with the main directions damped: those tell only the known classes apart."""
    sample = features[:: -(-len(features) // _MOST_SAMPLED)].astype(np.float32)
    centre = sample.mean(axis=0)
    variances, directions = np.linalg.eigh((sample - centre).T @ (sample - centre))
    rank = min(_DAMPED_DIRECTIONS, min(sample.shape) // 8)
    level = max(variances[-1 - rank], 1e-12)
    turn = directions / np.sqrt(1 + variances.clip(min=0) / level)
    points = np.empty_like(features)
    for start in range(0, len(features), _MOST_SAMPLED):
        moved = (features[start : start + _MOST_SAMPLED] - centre) @ turn
        lengths = np.linalg.norm(moved, axis=1, keepdims=True).clip(min=1e-9)
        points[start : start + _MOST_SAMPLED] = moved / lengths
    return points
