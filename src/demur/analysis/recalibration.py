"""What a new threshold cannot mend, and what it costs."""

import numpy as np
from scipy.stats import fisher_exact, norm

from demur.model.rule import DecisionRule
from demur.model.state import ModelState

_COLLAPSE, _CHANCE = 0.1, 0.01  # a fall in accuracy, and how seldom chance may give it
# How widely a new kind's scores spread, in deviations of the known images' scores. Fitted to the
# classes left out of the training parts in docs/review.md.
_NEW_KIND_SPREAD = 0.85


def has_collapsed(before: float, images_before: int, is_right: np.ndarray) -> bool:
    """Whether accuracy has fallen by ten points or more, and by more than chance explains."""
    right = round(before * images_before)
    table = [[right, images_before - right], [is_right.sum(), (~is_right).sum()]]
    is_real = fisher_exact(table, alternative="greater").pvalue <= _CHANCE
    return bool(is_real and before - is_right.mean() >= _COLLAPSE)


def caught_after(caught: float, old: DecisionRule, new: DecisionRule) -> float:
    """An estimate, for a new kind of which the old threshold catches the share `caught`. Its
    scores are taken to be normal."""
    low, high = np.quantile(old.calibration.scores.cpu().double().numpy(), [0.16, 0.84])
    spread = _NEW_KIND_SPREAD * max((high - low) / 2, 1e-12)
    rises = np.subtract(new.thresholds, old.thresholds) / spread
    return float(norm.cdf(norm.ppf(np.clip(caught, 0.01, 0.99)) - rises).mean())


def how_to_learn(state: ModelState) -> str:
    """A clause about labelled images: the way for this model to learn from them."""
    if state.is_teachable:
        return "give them to `demur teach`"
    return "add them to the training data for `demur train` (this model cannot take `demur teach`)"
