"""ReAct (Sun et al. 2021)."""

import numpy as np
import torch
from torch import Tensor

from demur.features.outputs import Outputs
from demur.scores.detector import WEAK_EVIDENCE, Detector


class React(Detector):
    """The energy after clipping the features at the training set's 90th percentile."""

    reason = WEAK_EVIDENCE
    required_head = "linear"
    ceiling: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        features = outputs.features
        ceiling = float(np.percentile(features.cpu().numpy(), 90))
        self.register_buffer("ceiling", features.new_tensor(ceiling))

    def forward(self, outputs: Outputs) -> Tensor:
        return -outputs.head(torch.minimum(outputs.features, self.ceiling)).logsumexp(dim=1)
