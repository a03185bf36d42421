"""Calibration images in groups, such as scenes or videos, say less than as many others would."""

import numpy as np

# Of the rate. With more, 20 to 80 groups drawn from the training parts of docs/results.md would
# spend under four fifths of it; with less, more draws would spend over twice the rate.
_MOST_WITHHELD = 0.25


def intraclass_correlation(values: np.ndarray, group: np.ndarray) -> float:
    """By the one-way analysis of variance; at least 0. `group` counts from 0 without gaps."""
    sizes = np.bincount(group)
    count, groups = len(values), len(sizes)
    if groups in (1, count):
        return 0.0
    means = np.bincount(group, values) / sizes
    between = sizes @ np.square(means - values.mean()) / (groups - 1)
    within = np.square(values - means[group]).sum() / (count - groups)
    usual_size = (count - sizes @ sizes / count) / (groups - 1)
    return (between - within) / (between + (usual_size - 1) * within) if between > within else 0.0


def effective_counts(scores: np.ndarray, group: np.ndarray) -> np.ndarray:
    """What each image counts for: 1 where its group's scores are unrelated, down to its share of
    the group where they are the same."""
    from scipy.stats import rankdata

    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    return 1 / (1 + (sizes[group] - 1) * intraclass_correlation(rankdata(scores), group))


def rows_for_a_new_group(scores: np.ndarray, weights: np.ndarray, false_alarm: float) -> np.ndarray:
    """As many rows as there are, some repeated, among whose scores an image ranks as it does in
    hierarchical conformal prediction (Lee, Barber and Willett 2023).

    There each group counts once. Here `weights` are the `effective_counts`, so without groups these
    are the rows as they stand.
    """
    count, total = len(scores), weights.sum()
    # The 1 in a p-value's (1 + k) / (n + 1), which stands above all the scores.
    own = max(total / count, min(1, _MOST_WITHHELD * false_alarm * total))
    above = np.arange(1, count + 1) * (total + own) / (count + 1) - own
    falling = np.argsort(-scores, kind="stable")
    return np.sort(falling[np.searchsorted(weights[falling].cumsum(), above, "right")])
