"""The consistency paper's scores (its equations 2 and 6)."""

import torch
from torch import Tensor

from demur.features.outputs import Needs, Outputs
from demur.scores.detector import ODD_POSE, TORN, Detector, TestViews


class AugmentEntropy(Detector):
    """The entropy of the softmax averaged over seeded crops and flips."""

    reason = TORN

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.needs = Needs(views=views.random)

    def forward(self, outputs: Outputs) -> Tensor:
        mean = outputs.view_logits.softmax(dim=2).mean(dim=0)
        return -(mean * mean.clamp(min=1e-30).log()).sum(dim=1)


class Rotation(Detector):
    """The loss of predicting each turn of the clean image. It needs no labels."""

    reason = ODD_POSE
    required_head = "rotation"

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.needs = Needs(also=views.turns())

    def forward(self, outputs: Outputs) -> Tensor:
        return _rotation_loss(outputs)


class Final(AugmentEntropy):
    """Augment-Entropy plus the loss of predicting each turn of the clean image."""

    reason = ODD_POSE
    required_head = "rotation"

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.needs = Needs(views=views.random, also=views.turns())

    def forward(self, outputs: Outputs) -> Tensor:
        return super().forward(outputs) + _rotation_loss(outputs)


def _rotation_loss(outputs: Outputs) -> Tensor:
    right = [
        outputs.at(turn).extra["rotation"].log_softmax(dim=1)[:, index]
        for index, turn in enumerate(outputs.needs.also)
    ]
    return -torch.stack(right).mean(dim=0)
