"""Conformal p-values: how a score ranks among the scores of held-out known images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.errors import DemurError
from demur.base.options import check_rate
from demur.base.text import listing

WORST_SCORE = torch.finfo(torch.float32).max  # stands for a score that is not finite


def images_needed(false_alarm: float, confidence: float | None = None) -> int:
    """The fewest calibration images with which any image can be called unknown at this rate."""
    if confidence is not None:
        return math.ceil(math.log(1 - confidence) / math.log1p(-false_alarm))
    count = max(1, math.floor(1 / false_alarm) - 2)
    while 1 / (count + 1) > false_alarm:
        count += 1
    return count


def finite(scores: Tensor, logits: Tensor) -> Tensor:
    is_sound = (scores.abs() < WORST_SCORE) & (logits.abs().sum(dim=1) < WORST_SCORE)
    return torch.where(is_sound, scores, WORST_SCORE)


def p_values_by_rank(count: int, confidence: float | None) -> np.ndarray:
    """For k = 0 to `count` calibration scores at least as high: (1 + k)/(count + 1).

    That is the mean of the true rate's Beta(k + 1, count - k) distribution over calibration sets.
    With a confidence it is that quantile instead (Vovk 2012).
    """
    higher = np.arange(count + 1)
    if confidence is None:
        return (1 + higher) / (count + 1)
    from scipy.special import betaincinv

    return np.append(betaincinv(higher[:-1] + 1, count - higher[:-1], confidence), 1.0)


class Calibration(nn.Module):
    """`guesses` are the predicted classes. With `per_class`, an image ranks only among those
    with its own, so the rate holds within each predicted class."""

    scores: Tensor
    guesses: Tensor
    pools: Tensor
    starts: Tensor
    table: Tensor

    def __init__(
        self,
        scores: Tensor,
        guesses: Tensor,
        classes: int,
        per_class: bool = False,
        confidence: float | None = None,
    ) -> None:
        super().__init__()
        self.per_class, self.confidence = per_class, confidence
        pools = guesses if per_class else torch.zeros_like(guesses)
        self.counts = pools.bincount(minlength=classes if per_class else 1).tolist()
        tables = [p_values_by_rank(count, confidence) for count in self.counts]
        starts = np.cumsum([0, *map(len, tables[:-1])])
        self.register_buffer("scores", scores.float())
        self.register_buffer("guesses", guesses)
        self.register_buffer("pools", pools, persistent=False)
        for name, values in (("starts", starts), ("table", np.concatenate(tables))):
            self.register_buffer(name, torch.from_numpy(values).to(scores.device), persistent=False)

    def p_values(self, scores: Tensor, guesses: Tensor) -> Tensor:
        """p-values in float64, where 1/20 <= 0.05 holds."""
        pool = guesses if self.per_class else torch.zeros_like(guesses)
        higher = (self.scores >= scores[:, None]) & (self.pools == pool[:, None])
        p_values = self.table[self.starts[pool] + higher.long().sum(dim=1)]
        return p_values * (scores < WORST_SCORE).to(p_values.dtype)

    forward = p_values

    def thresholds(self, false_alarm: float) -> list[float]:
        """The score above which an image is unknown: one, or one for each class."""
        found = []
        for pool, count in enumerate(self.counts):
            start = int(self.starts[pool])
            allowed = int((self.table[start : start + count + 1] <= false_alarm).sum())
            descending = self.scores[self.pools == pool].sort(descending=True).values
            found.append(float(descending[allowed - 1]) if allowed else WORST_SCORE)
        return found

    @property
    def least_false_alarm(self) -> float:
        return float(self.table[self.starts].max())

    def most_false_alarms(self, false_alarm: float) -> float:
        """What the true rate exceeds for one calibration set in 200."""
        from scipy.special import betaincinv

        bounds = []
        for count in filter(None, self.counts):
            allowed = int((p_values_by_rank(count, self.confidence) <= false_alarm).sum())
            bounds.append(betaincinv(max(1, allowed), count - max(1, allowed) + 1, 0.995))
        return float(max(bounds))

    def check(self, false_alarm: float, classes: Sequence[str]) -> None:
        check_rate("The false-alarm rate", false_alarm)
        needed = images_needed(false_alarm, self.confidence)
        if min(self.counts) >= needed:
            return
        if self.per_class:
            few = [name for name, count in zip(classes, self.counts, strict=True) if count < needed]
            have = f"for each predicted class; {listing(few)} have fewer"
        else:
            have = f"and there are {self.counts[0]}"
        raise DemurError(
            f"A false-alarm rate of {false_alarm:g} needs at least {needed} calibration images "
            f"{have}. Raise the rate, or run `demur calibrate` on more known images."
        )
