"""Two promises about known images: few wrong answers, and sets that hold the true class."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

USUAL_CONFIDENCE = 0.9
_NEVER = 2.0  # a confidence that no image reaches
_STARTS = 3


@dataclass(frozen=True)
class ErrorBound:
    """With probability `confidence`, at most `max_error` of the answered known images are wrong."""

    max_error: float
    confidence: float
    least_confidence: float  # that an answer needs
    false_alarm: float  # images that are unknown at this rate took no part, so get no answer
    unsure_share: float  # of the calibration images

    def doubts(self, probabilities: Tensor, p_value: Tensor) -> Tensor:
        return (probabilities.amax(dim=1) < self.least_confidence) | (p_value <= self.false_alarm)

    @property
    def answers_any(self) -> bool:
        return self.least_confidence < _NEVER


@dataclass(frozen=True)
class LabelSets:
    """The best guess, and every class that is probable enough (Sadinle et al. 2019)."""

    coverage: float
    least_probability: float

    def __call__(self, probabilities: Tensor) -> Tensor:
        best = probabilities.amax(dim=1, keepdim=True)
        return probabilities >= best.clamp(max=self.least_probability)


def answers_needed(max_error: float, confidence: float) -> int:
    """So many answers, all of them right, are the least that can show the bound."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-max_error))


def least_confidence(
    confidences: np.ndarray, is_wrong: np.ndarray, max_error: float, confidence: float
) -> float:
    """The lowest cut at which a binomial test rejects "more than `max_error` are wrong".

    Cuts are tested from the surest down, until one fails (Learn then Test, Angelopoulos et al.
    2021). One sure mistake would end that at once, so it starts afresh at a few fixed places,
    which share the risk (the fallback procedure, Wiens 2003).
    """
    from scipy.stats import binom

    order = np.argsort(-confidences, kind="stable")
    cuts, wrong = confidences[order], np.cumsum(is_wrong[order])
    answered = np.searchsorted(-cuts, -cuts, "right")  # ties are answered together
    chance = binom.cdf(wrong[answered - 1], answered, max_error)
    starts = _starts(len(cuts), max_error, 1 - confidence)
    found, risk = _NEVER, 0.0
    for row in range(len(cuts)):
        risk += (1 - confidence) / len(starts) * (row in starts)
        if risk and chance[row] <= risk:
            found = float(cuts[row])
        else:
            risk = 0
    return found


def _starts(count: int, max_error: float, risk: float) -> set[int]:
    first = answers_needed(max_error, 1 - risk / _STARTS)
    if count < 2 * first:
        return {min(count, answers_needed(max_error, 1 - risk)) - 1}
    return {first - 1 + step * (count - first) // _STARTS for step in range(_STARTS)}


def least_probability(of_true_class: np.ndarray, coverage: float) -> float:
    missed = math.floor((len(of_true_class) + 1) * (1 - coverage) + 1e-9)
    return float(np.sort(of_true_class)[missed - 1]) if missed else 0.0
