"""Keeping the false-alarm rate within a class whose images all look strange, as a rare one's do."""

import numpy as np
import torch
from torch import Tensor, nn

from demur.calibration.dependence import effective_counts, rows_for_a_new_group

LEAST_IMAGES = 5
_ROUNDS = 40
_CHANCE = 0.05
_LEAST_WEIGHT = 0.3


class ClassOffsets(nn.Module):
    """What is taken off a score: each class's offset, weighted by how likely that class is.

    The weights treat all classes as equally common, or a rare one would seldom get its own.
    """

    offsets: Tensor
    handicaps: Tensor
    sharpness: Tensor

    def __init__(self, offsets: Tensor, handicaps: Tensor, sharpness: Tensor) -> None:
        super().__init__()
        self.register_buffer("offsets", offsets)
        self.register_buffer("handicaps", handicaps)
        self.register_buffer("sharpness", sharpness)

    def weights(self, logits: Tensor) -> Tensor:
        return (logits * self.sharpness - self.handicaps).softmax(dim=1)

    def forward(self, logits: Tensor) -> Tensor:
        return (self.weights(logits) @ self.offsets).nan_to_num(0)


def is_rare(counts: np.ndarray) -> np.ndarray:
    """Which classes have under half the images of the average one."""
    return counts < counts.mean() / 2


def fit_class_offsets(
    scores: Tensor,
    logits: Tensor,
    labels: Tensor,
    groups: np.ndarray,
    temperature: float,
    false_alarm: float,
) -> ClassOffsets | None:
    """From held-out known images; None where one threshold already suits every class.

    A rare class gets an offset if it is above the rate at all. Any other must be clearly above
    twice the rate, since each offset also lets through the unknowns that resemble its class.
    """
    from scipy.special import betainc

    counts = labels.bincount(minlength=logits.shape[1]).cpu().numpy()
    handicaps = logits.new_tensor(np.log(counts + 1))
    class_offsets = ClassOffsets(
        torch.zeros_like(handicaps), handicaps, logits.new_tensor(1 / temperature)
    )
    values, classes = scores.cpu().numpy(), labels.cpu().numpy()
    weights = effective_counts(values, groups)
    is_alarm = values > _threshold(values, weights, false_alarm)
    alarms, passes = (
        np.bincount(classes, weights * side, len(counts)) for side in (is_alarm, ~is_alarm)
    )
    # The binomial tail, for counts that need not be whole.
    is_clear = betainc(alarms, passes + 1, min(1, 2 * false_alarm)) < _CHANCE / len(counts)
    is_over = alarms > false_alarm * (alarms + passes)
    needy = np.flatnonzero((is_clear | (is_over & is_rare(counts))) & (counts >= LEAST_IMAGES))
    is_ordinary = ~np.isin(classes, needy)
    if is_ordinary.all() or not is_ordinary.any():
        return None
    # An image that is plainly taken for another class gains nothing from its own class's offset.
    can_gain = class_offsets.weights(logits).gather(1, labels[:, None])[:, 0] > _LEAST_WEIGHT
    members = {label: ((labels == label) & can_gain).cpu().numpy() for label in needy.tolist()}
    for _ in range(_ROUNDS):
        adjusted = (scores - class_offsets(logits)).cpu().numpy()
        usual = _threshold(adjusted[is_ordinary], weights[is_ordinary], false_alarm)
        for label, rows in members.items():
            own = _threshold(adjusted[rows], weights[rows], false_alarm) if rows.any() else usual
            excess = own - usual
            class_offsets.offsets[label] = (class_offsets.offsets[label] + excess / 2).clamp(min=0)
    return class_offsets


def _threshold(scores: np.ndarray, weights: np.ndarray, false_alarm: float) -> float:
    """The conformal one for a new group, as the model's is; with too few scores, their largest."""
    rows = rows_for_a_new_group(scores, weights, false_alarm)
    allowed = max(1, int(false_alarm * (len(scores) + 1)))
    return float(np.sort(scores[rows])[-min(allowed, len(scores))])
