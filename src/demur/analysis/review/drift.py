"""Has anything changed? A permutation test of unlabelled images against held-out known ones."""

import numpy as np
from scipy.stats import rankdata

from demur.analysis.review.pool import Pool
from demur.features.neighbours import nearest

LEVEL = 0.05
# Other shots of one scene must be one point too, or new scenes of known classes count as change.
WIDENING = 1.4
_PERMUTATIONS = 999
_NEIGHBOURHOODS = (8, 12)
_MOST_TESTED = 2000  # unlabelled points; the known images limit what more could show


def p_value(pool: Pool) -> float:
    """If nothing has changed, which points are unlabelled is a matter of chance. So that is drawn
    again and again, and the real draw is ranked among the others: by how high their scores are
    as a whole, and by how far those with high scores keep each other's company."""
    random = np.random.default_rng(0)
    tested = np.sort(random.permutation(pool.size)[:_MOST_TESTED])
    rows = np.concatenate([tested, np.arange(pool.size, len(pool.points))])
    draws = _draws(rows < pool.size, pool.strata[rows], random)
    scores = pool.scores[rows]
    counts = [(scores - 0.5).clip(min=0) @ draws]
    counts += _crowding(pool.points[rows], scores, draws)
    rarest = np.min([rankdata(-one.round(4), "max") for one in counts], axis=0)
    return float((rarest <= rarest[0]).mean())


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


def _crowding(points: np.ndarray, scores: np.ndarray, draws: np.ndarray) -> list[np.ndarray]:
    """For each size of neighbourhood, a value for each draw."""
    near = nearest(points, points, min(len(points) - 1, max(_NEIGHBOURHOODS)), are_same=True).rows
    weighted = (0.5 + scores).clip(0, 4).astype(np.float32)[:, None] * draws
    found = []
    for size in _NEIGHBOURHOODS:
        company = sum(weighted[rows] for rows in near.T[:size])
        found.append((weighted.clip(min=0) * np.square(np.maximum(company, 0))).sum(axis=0))
    return found
