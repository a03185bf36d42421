"""Virtual-logit matching (Wang et al. 2022)."""

import torch
from torch import Tensor

from demur.features.outputs import Outputs
from demur.scores.detector import FAR_FROM_CLASSES, Detector


class VirtualLogit(Detector):
    """alpha |the features' part outside the training set's principal subspace| - log sum exp z.

    The subspace has half as many dimensions as the features, or as there are training images.
    """

    reason = FAR_FROM_CLASSES
    required_head = "linear"
    origin: Tensor
    outside: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        weight, bias = outputs.head.weight.double(), outputs.head.bias
        origin = weight.new_zeros(weight.shape[1])
        if bias is not None:
            # A softmax head's rows may sum to zero; that direction is rounding, not rank.
            origin = -torch.linalg.pinv(weight, rtol=1e-5) @ bias.double()
        points = outputs.features.double() - origin
        directions = torch.linalg.eigh(points.T @ points).eigenvectors  # weakest first
        outside = directions[:, : points.shape[1] - min(points.shape) // 2]
        residual = (points @ outside).norm(dim=1).mean().clamp(min=1e-12)
        alpha = outputs.logits.amax(dim=1).mean().abs() / residual
        self.register_buffer("origin", origin.float())
        self.register_buffer("outside", (outside * alpha).float())

    def forward(self, outputs: Outputs) -> Tensor:
        virtual = ((outputs.features - self.origin) @ self.outside).norm(dim=1)
        return virtual - outputs.logits.logsumexp(dim=1)
