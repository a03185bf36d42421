"""Scaled Cosine (Techapanurak et al. 2020)."""

from torch import Tensor

from demur.augment.fixed_views import PLAIN
from demur.features.outputs import Outputs
from demur.scores.detector import WEAK_EVIDENCE, Detector


class MaxCosine(Detector):
    """1 - the largest cosine between the features and a class's weights."""

    reason = WEAK_EVIDENCE
    required_head = "cosine"

    def forward(self, outputs: Outputs) -> Tensor:
        return 1 - outputs.at(PLAIN).extra["cosine"].amax(dim=1)
