"""How well scores tell unknown images from known ones. Higher scores mean unknown."""

import math

import numpy as np


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    return float(_beaten(unknown, known).mean())


def auroc_interval(known: np.ndarray, unknown: np.ndarray) -> tuple[float, float]:
    """95%, from DeLong's variance."""
    shares = _beaten(unknown, known), _beaten(known, unknown)
    variance = sum(share.var(ddof=1) / len(share) for share in shares if len(share) > 1)
    middle, reach = float(shares[0].mean()), 1.96 * math.sqrt(variance)
    return max(0.0, middle - reach), min(1.0, middle + reach)


def auroc_difference_interval(
    old: tuple[np.ndarray, np.ndarray], new: tuple[np.ndarray, np.ndarray]
) -> tuple[float, float]:
    """95%, DeLong's, for two models' (known, unknown) scores of the same images."""
    shares = _beaten(new[1], new[0]) - _beaten(old[1], old[0]), _beaten(*new) - _beaten(*old)
    variance = sum(share.var(ddof=1) / len(share) if len(share) > 1 else 1 for share in shares)
    middle, reach = float(shares[0].mean()), 1.96 * math.sqrt(variance)
    return max(-1.0, middle - reach), min(1.0, middle + reach)


def share_difference_interval(old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
    """95%, for two yes-or-no outcomes of the same images (Bonett and Price 2012)."""
    total = len(old) + 2
    gained, lost = ((new & ~old).sum() + 1) / total, ((old & ~new).sum() + 1) / total
    middle = float(gained - lost)
    reach = 1.96 * math.sqrt((gained + lost - middle**2) / total)
    return max(-1.0, middle - reach), min(1.0, middle + reach)


def _beaten(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others below it; a tie counts half."""
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(others))


def share_interval(count: float, total: int) -> tuple[float, float]:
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
