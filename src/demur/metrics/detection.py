"""How well scores tell unknown images from known ones. Higher scores mean unknown."""

import math
from statistics import NormalDist

import numpy as np


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    return float(_beaten(unknown, known).mean())


def effective_count(groups: np.ndarray) -> float:
    """How many independent images these are worth, if each group's behave as one (Kish 1965)."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / np.square(sizes).sum()) if len(sizes) else 0.0


def auroc_interval(
    known: np.ndarray, unknown: np.ndarray, counts: tuple[float, float] | None = None
) -> tuple[float, float]:
    """95%. `counts` are the two sets' effective ones."""
    shares = 1 - _beaten(known, unknown), _beaten(unknown, known)
    return _delong(shares, (0, 1), counts, 0.95)


def auroc_difference_interval(
    old: tuple[np.ndarray, np.ndarray],
    new: tuple[np.ndarray, np.ndarray],
    counts: tuple[float, float] | None = None,
    level: float = 0.95,
) -> tuple[float, float]:
    """For two models' (known, unknown) scores of the same images."""
    shares = _beaten(*old) - _beaten(*new), _beaten(new[1], new[0]) - _beaten(old[1], old[0])
    return _delong(shares, (-1, 1), counts, level)


def _delong(
    shares: tuple[np.ndarray, np.ndarray],
    ends: tuple[float, float],
    counts: tuple[float, float] | None,
    level: float,
) -> tuple[float, float]:
    """DeLong's interval, from each image's share of the pairs that it wins. Each set gains one
    doubtful image, or sets that happen not to overlap would give an interval of no width."""
    middle, variance = float(shares[0].mean()), 0.0
    for share, count in zip(shares, counts or map(len, shares), strict=True):
        squares = count * share.var() + 0.25 + (middle - sum(ends) / 2) ** 2
        variance += squares / count / (count + 1)
    reach = _deviations(level) * math.sqrt(variance)
    return max(ends[0], middle - reach), min(ends[1], middle + reach)


def share_difference_interval(
    old: np.ndarray, new: np.ndarray, count: float | None = None, level: float = 0.95
) -> tuple[float, float]:
    """For two yes-or-no outcomes of the same images (Bonett and Price 2012)."""
    count = count or len(old)
    gained, lost = ((count * one.mean() + 1) / (count + 2) for one in (new & ~old, old & ~new))
    middle = float(gained - lost)
    reach = _deviations(level) * math.sqrt((gained + lost - middle**2) / (count + 2))
    return max(-1.0, middle - reach), min(1.0, middle + reach)


def _deviations(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def _beaten(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others below it; a tie counts half."""
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(others))


def share_interval(count: float, total: float) -> tuple[float, float]:
    """95%, Wilson's."""
    z2, share = 1.96**2, count / total
    middle = (share + z2 / (2 * total)) / (1 + z2 / total)
    reach = math.sqrt(z2 * (share * (1 - share) / total + z2 / (4 * total**2))) / (1 + z2 / total)
    return max(0.0, middle - reach), min(1.0, middle + reach)


def tnr_at_tpr95(known: np.ndarray, unknown: np.ndarray) -> float:
    """The papers' measure: the share of unknown images caught while 95% of known ones pass."""
    return float((unknown > np.sort(known)[(95 * len(known) - 1) // 100]).mean())


def fpr_at_95(known: np.ndarray, unknown: np.ndarray) -> float:
    """OpenOOD's measure: the share of known images rejected when 95% of unknown ones are."""
    return float((known >= np.sort(unknown)[::-1][(95 * len(unknown) - 1) // 100]).mean())


def aupr(known: np.ndarray, unknown: np.ndarray) -> float:
    """Average precision, with unknown as the positive class."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_joined(known, unknown)))


def roc_curve(known: np.ndarray, unknown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False alarms, and the share caught."""
    from sklearn import metrics

    return metrics.roc_curve(*_joined(known, unknown))[:2]


def oscr_curve(
    known: np.ndarray, correct: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The share of unknown images let through, and of known ones passed with the right class
    (Dhamija et al. 2018)."""
    thresholds = np.concatenate([[-np.inf], np.unique(np.concatenate([known, unknown]))])
    through = np.searchsorted(np.sort(unknown), thresholds, "right") / len(unknown)
    return through, np.searchsorted(np.sort(known[correct]), thresholds, "right") / len(known)


def oscr(known: np.ndarray, correct: np.ndarray, unknown: np.ndarray) -> float:
    through, right = oscr_curve(known, correct, unknown)
    return float((np.diff(through) * (right[1:] + right[:-1]) / 2).sum())


def risk_coverage_curve(scores: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share answered, lowest scores first, and the error rate among those."""
    answered = np.arange(1, len(scores) + 1)
    return answered / len(scores), np.cumsum(~correct[np.argsort(scores, kind="stable")]) / answered


def aurc(scores: np.ndarray, correct: np.ndarray) -> float:
    return float(risk_coverage_curve(scores, correct)[1].mean())


def _joined(known: np.ndarray, unknown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_unknown = np.arange(len(known) + len(unknown)) >= len(known)
    return is_unknown, np.concatenate([known, unknown]).astype(np.float64)
