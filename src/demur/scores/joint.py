"""Scores from one softmax over (turn, class) pairs."""

import torch
from torch import Tensor

from demur.features.outputs import Needs, Outputs
from demur.scores.detector import ODD_POSE, Detector, TestViews
from demur.scores.logits import doubt


def aligned_logits(outputs: Outputs, turns: int) -> Tensor:
    """The mean, over the turned views, of the class logits that belong to each view's turn."""
    blocks = [
        outputs.at(view).extra["joint"].unflatten(1, (turns, -1))[:, index % turns]
        for index, view in enumerate(outputs.needs.also)
    ]
    return torch.stack(blocks).mean(dim=0)


class CsiEnsemble(Detector):
    """CSI-ens (Tack et al. 2020): 1 - max softmax of the aligned logits."""

    reason = ODD_POSE
    required_head = "joint"

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.needs = Needs(also=views.turns())

    def forward(self, outputs: Outputs) -> Tensor:
        return doubt(aligned_logits(outputs, len(self.needs.also)))


class JointMaxLogit(Detector):
    """Minus the largest aligned logit, over the turns and their mirrors."""

    reason = ODD_POSE
    required_head = "joint"

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.turns = len(views.turns())
        mirrored = views.turns(mirror=True) if any(view.mirror for view in views.shifted) else ()
        self.needs = Needs(views=(), also=views.turns() + mirrored)

    def forward(self, outputs: Outputs) -> Tensor:
        return -aligned_logits(outputs, self.turns).amax(dim=1)
