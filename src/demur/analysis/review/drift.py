"""Has anything changed? A permutation test of unlabelled images against held-out known ones."""

import numpy as np
from scipy.stats import rankdata

from demur.analysis.review.pool import Pool
from demur.features.near_duplicates import members
from demur.features.neighbours import nearest

LEVEL = 0.05
# Other shots of one scene must be one point too, or new scenes of known classes count as change.
WIDENING = 1.4
_PERMUTATIONS = 999
_NEIGHBOURHOODS = (8, 12)
# Tuned on held-out near-duplicate groups of the training parts in docs/review.md, where other
# scenes of the known classes stay below it. In deviations of the known images' scores.
_HIGH_SCORE = 1.2
_AROUND, _HIGHEST_POINTS = 6, 5
_USUAL_ALARMS, _MANY_ALARMS = 0.05, 0.15
_MOST_TESTED = 2000  # unlabelled points; the known images limit what more could show


def p_value(pool: Pool) -> float:
    """If nothing has changed, which points are unlabelled is a matter of chance. So that is drawn
    again and again, and the real draw is ranked among the others: by how high their scores are
    as a whole and in single classes, and by how far those with high scores keep each other's
    company."""
    random = np.random.default_rng(0)
    tested = np.sort(random.permutation(pool.size)[:_MOST_TESTED])
    rows = np.concatenate([tested, np.arange(pool.size, len(pool.points))])
    draws = _draws(rows < pool.size, pool.strata[rows], random)
    scores = pool.scores[rows]
    counts = [(scores - 0.5).clip(min=0) @ draws, _in_few_classes(pool.strata[rows], scores, draws)]
    counts += _crowding(pool.points[rows], scores, draws)
    rarest = np.min([rankdata(-one.round(4), "max") for one in counts], axis=0)
    return float((rarest <= rarest[0]).mean())


def is_large(pool: Pool) -> bool:
    """With enough images any other day is significant. A change that matters triples the alarms,
    or fills some neighbourhoods with unlabelled images that score high."""
    if has_many_alarms(pool):
        return True
    rows = np.argsort(-pool.scores[: pool.size])[:_MOST_TESTED]
    near = nearest(pool.points[rows], pool.points, min(_AROUND, len(pool.points))).rows
    around = np.where(near < pool.size, pool.scores[near], 0).mean(axis=1)
    return bool(np.sort(around)[-_HIGHEST_POINTS:].mean() >= _HIGH_SCORE)


def has_many_alarms(pool: Pool) -> bool:
    scores, known = np.split(pool.scores, [pool.size])
    return bool(np.mean(scores > np.quantile(known, 1 - _USUAL_ALARMS)) >= _MANY_ALARMS)


def _draws(
    is_unlabelled: np.ndarray, strata: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Points x draws, the real one first: 1 if unlabelled, less that stratum's share of those."""
    draws = np.tile(is_unlabelled[:, None].astype(np.float32), _PERMUTATIONS + 1)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        draws[rows, 1:] = random.permuted(draws[rows, 1:], axis=0)
        draws[rows] -= is_unlabelled[rows].mean()
    return draws


def _in_few_classes(strata: np.ndarray, scores: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """A new kind is mostly taken for one class, even where its features keep no company."""
    each = [(scores[rows] - 1).clip(min=0) @ draws[rows] for rows in members(strata)]
    return np.square(np.maximum(each, 0)).sum(axis=0)


def _crowding(points: np.ndarray, scores: np.ndarray, draws: np.ndarray) -> list[np.ndarray]:
    """For each size of neighbourhood, a value for each draw."""
    near = nearest(points, points, min(len(points) - 1, max(_NEIGHBOURHOODS)), are_same=True).rows
    weighted = scores.clip(0, 4).astype(np.float32)[:, None] * draws
    found = []
    for size in _NEIGHBOURHOODS:
        company = sum(weighted[rows] for rows in near.T[:size])
        found.append((weighted.clip(min=0) * np.square(np.maximum(company, 0))).sum(axis=0))
    return found
