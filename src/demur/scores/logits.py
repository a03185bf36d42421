"""Scores that are one line of the logits z."""

import torch
from torch import Tensor

from demur.features.outputs import Outputs
from demur.scores.detector import TORN, WEAK_EVIDENCE, Detector


def doubt(logits: Tensor) -> Tensor:
    """1 - max softmax, as the sum of the other classes: subtracting would round it to 0."""
    is_best = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    return logits.softmax(dim=1).masked_fill(is_best, 0).sum(dim=1)


class MaxSoftmax(Detector):
    """1 - max softmax(z) (Hendrycks and Gimpel 2017): the papers' "Baseline"."""

    reason = TORN

    def forward(self, outputs: Outputs) -> Tensor:
        return doubt(outputs.logits)


class MaxLogit(Detector):
    """-max z (Hendrycks et al. 2022)."""

    reason = WEAK_EVIDENCE

    def forward(self, outputs: Outputs) -> Tensor:
        return -outputs.logits.amax(dim=1)


class Energy(Detector):
    """-log sum exp z (Liu et al. 2020)."""

    reason = WEAK_EVIDENCE

    def forward(self, outputs: Outputs) -> Tensor:
        return -outputs.logits.logsumexp(dim=1)


class GeneralisedEntropy(Detector):
    """GEN (Liu et al. 2023): the sum of (p (1 - p))^0.1 over the 100 likeliest classes."""

    reason = TORN

    def forward(self, outputs: Outputs) -> Tensor:
        logits = outputs.logits
        top = logits.softmax(dim=1).topk(min(100, logits.shape[1]), dim=1).values
        rest = torch.cat([doubt(logits)[:, None], 1 - top[:, 1:]], dim=1)
        return ((top * rest) ** 0.1).sum(dim=1)
