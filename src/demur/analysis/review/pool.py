"""A pile and a model's held-out known images, mixed so that each can be judged by the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from demur.features.neighbours import nearest, nearest_within
from demur.model.reference import HeldOut

_BURST_OF_SPREAD, _BURST_OF_NEAREST = 0.4, 0.6
_BURST_NEIGHBOURS = 16
_FOREIGN_SHARE = 1 / 3
_SHAKE = 0.03  # a cosine distance that a small shift or change of light stays within
_STRANGENESS = (-3.0, 5.0)  # so that one wild image does not taint all its neighbours
_LEAST_IN_STRATUM = 5
_DAMPED_DIRECTIONS = 20
_MOST_SAMPLED = 2000


class Images(NamedTuple):
    features: np.ndarray  # (N, features), of length 1
    scores: np.ndarray
    guesses: np.ndarray


@dataclass(frozen=True, eq=False)
class Pool:
    """Each burst is one point. The pile's points come first, then the known ones."""

    points: np.ndarray  # of length 1
    strangeness: np.ndarray  # the score, in deviations of the known images' scores
    guesses: np.ndarray
    point_of: np.ndarray  # for each image of the pile

    @classmethod
    def of(cls, pile: Images, known: HeldOut, widening: float = 1) -> "Pool":
        reach = _burst_reach(known)
        # A foreign kind can be far tighter than any known class, and must not pass for one object.
        foreign_reach = min(reach, max(_FOREIGN_SHARE * reach, _SHAKE))
        reach *= widening
        is_foreign = pile.scores > known.scores.max()
        point_of = bursts(pile.features, np.where(is_foreign, foreign_reach, reach))
        own = np.unique(point_of, return_index=True)[1]
        others = np.unique(bursts(known.features, reach), return_index=True)[1]
        scores = np.concatenate([pile.scores[own], known.scores[others]]).astype(np.float64)
        low, middle, high = np.quantile(scores[len(own) :], [0.16, 0.5, 0.84])
        spread = max((high - low) / 2, high - middle, 1e-12)
        return cls(
            _spread_out(np.concatenate([pile.features[own], known.features[others]])),
            ((scores - middle) / spread).clip(*_STRANGENESS),
            np.concatenate([pile.guesses[own], known.guesses[others]]),
            point_of,
        )

    @cached_property
    def size(self) -> int:
        """Of the pile, in points."""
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


def bursts(features: np.ndarray, reach: float | np.ndarray) -> np.ndarray:
    """A number for each image, shared by shots of one object, in the order of their first."""
    near = nearest_within(features, _BURST_NEIGHBOURS)
    reach = np.broadcast_to(reach, len(features))
    first, rank = np.nonzero(near.distances <= reach[:, None])
    edges = np.ones(len(first)), (first, near.rows[first, rank])
    chain = connected_components(coo_array(edges, shape=(len(features),) * 2), directed=False)[1]
    leader = np.arange(len(features))
    # In a dense pile, close pairs chain right across a class. A burst stays near its first shot.
    for rows in np.split(np.argsort(chain, kind="stable"), np.cumsum(np.bincount(chain))[:-1]):
        for start in range(0, len(rows) - 1, _MOST_SAMPLED):
            _lead(features, rows[start : start + _MOST_SAMPLED], reach, leader)
    return np.unique(leader, return_inverse=True)[1]


def _lead(features: np.ndarray, rows: np.ndarray, reach: np.ndarray, leader: np.ndarray) -> None:
    own = features[rows].astype(np.float32)
    is_near, is_free = 1 - own @ own.T <= 2 * reach[rows, None], np.ones(len(rows), bool)
    for place in range(len(rows)):
        if is_free[place]:
            leader[rows[is_near[place] & is_free]] = rows[place]
            is_free &= ~is_near[place]


def _burst_reach(known: HeldOut) -> float:
    """Nearer than distinct known images come to each other."""
    rows = np.unique(known.units, return_index=True)[1]
    distinct = known.features[rows]
    to_nearest = np.median(nearest(distinct, distinct, 1, are_same=True).distances)
    spread = _usual_distance(distinct, known.guesses[rows])
    return float(min(_BURST_OF_SPREAD * spread, _BURST_OF_NEAREST * to_nearest))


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
