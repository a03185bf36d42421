"""A review of unlabelled images: numbers in, numbers out."""

from dataclasses import dataclass

import numpy as np

from demur.analysis.review import drift, groups, shift
from demur.analysis.review.pool import Images, Pool
from demur.model.reference import HeldOut


@dataclass(frozen=True, eq=False)
class Review:
    """Rows are those of the unlabelled images. There are groups or shifted classes, never both."""

    p_value: float
    changed: bool  # by more than chance, and by enough to matter
    is_flagged: np.ndarray
    expected: float  # how many would be flagged by chance
    groups: list[np.ndarray]
    shifted: list[int]  # classes
    near_duplicates: np.ndarray

    @property
    def lone(self) -> np.ndarray:
        if self.shifted:
            return np.zeros(0, int)
        grouped = np.concatenate([np.zeros(0, int), *self.groups])
        return np.setdiff1d(np.flatnonzero(self.is_flagged), grouped)


def review_unlabelled(
    unlabelled: Images, is_unknown: np.ndarray, known: HeldOut, false_alarm: float
) -> Review:
    """What is unknown by itself stays flagged. Further images are flagged only as members of a
    group after a change, so that an unchanged set costs no further false alarms."""
    p_value, pool = (
        drift.p_value(Pool.of(unlabelled, known, drift.WIDENING)),
        Pool.of(unlabelled, known),
    )
    changed = p_value <= drift.LEVEL and drift.is_large(pool)
    shifted = shift.shifted_classes(pool, unlabelled, known) if changed else []
    found = [] if shifted else _new_kinds(pool, is_unknown, changed, false_alarm)
    kinds = [rows for rows in found if not shift.is_another_look(unlabelled, rows, known)]
    if found and not kinds:  # all that stood out is explained
        changed = changed and drift.has_many_alarms(pool)
    is_flagged = is_unknown.copy()
    for rows in kinds:
        is_flagged[rows] = True
    expected = false_alarm * len(is_flagged)
    return Review(p_value, changed, is_flagged, expected, kinds, shifted, pool.point_of)


def _new_kinds(
    pool: Pool, is_unknown: np.ndarray, changed: bool, false_alarm: float
) -> list[np.ndarray]:
    ranks = groups.ranks_among_known(pool)
    if changed:
        is_suspect = is_unknown | (ranks[pool.point_of] <= false_alarm)
    else:  # chance brings a few alarms together too; only a plain outlier counts
        is_suspect = is_unknown & (pool.scores[pool.point_of] > pool.scores[pool.size :].max())
    kinds = groups.kinds(pool, np.unique(pool.point_of[is_suspect]), ranks)
    return [_images_of(kind, pool, is_suspect) for kind in kinds]


def _images_of(points: np.ndarray, pool: Pool, is_flagged: np.ndarray) -> np.ndarray:
    place = np.full(pool.size, -1)
    place[points] = np.arange(len(points))
    rows = np.flatnonzero(is_flagged & (place[pool.point_of] >= 0))
    return rows[np.argsort(place[pool.point_of[rows]], kind="stable")]
