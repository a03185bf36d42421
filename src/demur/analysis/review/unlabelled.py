"""A review of unlabelled images: numbers in, numbers out."""

from dataclasses import dataclass

import numpy as np

from demur.analysis.review import drift, groups
from demur.analysis.review.pool import Images, Pool
from demur.model.reference import HeldOut


@dataclass(frozen=True, eq=False)
class Review:
    """Rows are those of the unlabelled images."""

    p_value: float
    is_flagged: np.ndarray
    expected: float  # how many would be flagged by chance
    groups: list[np.ndarray]
    shifted: list[int]  # classes
    near_duplicates: np.ndarray

    @property
    def changed(self) -> bool:
        return self.p_value <= drift.LEVEL

    @property
    def lone(self) -> np.ndarray:
        grouped = np.concatenate([np.zeros(0, int), *self.groups])
        return np.setdiff1d(np.flatnonzero(self.is_flagged), grouped)


def review_unlabelled(
    unlabelled: Images, is_unknown: np.ndarray, known: HeldOut, false_alarm: float
) -> Review:
    """What is unknown by itself stays flagged. Images vouch for each other only where
    something has changed, so that an unchanged set costs no further false alarms."""
    p_value, pool = (
        drift.p_value(Pool.of(unlabelled, known, drift.WIDENING)),
        Pool.of(unlabelled, known),
    )
    ranks = groups.ranks_among_known(pool)
    changed, is_flagged, rate = p_value <= drift.LEVEL, is_unknown, false_alarm
    if changed:
        is_flagged = is_unknown | (ranks[pool.point_of] <= false_alarm)
        highest = pool.scores[pool.size :]
        is_alarm = highest > np.quantile(highest, 1 - false_alarm)
        rate = max(rate, float((is_alarm | (ranks[pool.size :] <= false_alarm)).mean()))
    points = np.unique(pool.point_of[is_flagged])
    if not changed:  # chance brings a few alarms together too; only a plain outlier counts
        points = points[pool.scores[points] > pool.scores[pool.size :].max()]
    return Review(
        p_value,
        is_flagged,
        rate * len(is_flagged),
        [_images_of(kind, pool, is_flagged) for kind in groups.kinds(pool, points, ranks)],
        groups.shifted_classes(pool, ranks) if changed else [],
        pool.point_of,
    )


def _images_of(points: np.ndarray, pool: Pool, is_flagged: np.ndarray) -> np.ndarray:
    place = np.full(pool.size, -1)
    place[points] = np.arange(len(points))
    rows = np.flatnonzero(is_flagged & (place[pool.point_of] >= 0))
    return rows[np.argsort(place[pool.point_of[rows]], kind="stable")]
