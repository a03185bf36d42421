"""Terms that are added to a score on frozen features: for corrupted images, and for outliers."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.features.outputs import Outputs
from demur.scores.detector import Detector

CORRUPTION, OUTLIERS = "corruption", "outlier-likeness"
_MOST_IN_KERNEL = 1000  # known images; and as many outliers
_KERNEL_RIDGE = 0.03


class CorruptionEstimate(Detector):
    """How much blur, dim light, noise or compression has raised an image's score.

    The consistency paper asks a network to answer alike for two views of an image. This asks it
    of the score, in closed form: a ridge regression from the features to the rise.
    """

    weight: Tensor
    bias: Tensor
    most: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        features = outputs.joined_features
        self.register_buffer("weight", features.new_zeros(features.shape[1]))
        self.register_buffer("bias", features.new_zeros(()))
        self.register_buffer("most", features.new_zeros(()))

    def fit_rise(self, clean: Tensor, corrupted: Tensor, rise: Tensor, most: Tensor) -> None:
        """No more than `most` is ever forgiven, so that blur cannot excuse a foreign image."""
        self.most, rise = most, rise.clamp(-most, most)
        points, targets = torch.cat([clean, corrupted]), torch.cat([torch.zeros_like(rise), rise])
        centre, level = points.mean(dim=0), targets.mean()
        gram = (points - centre) @ (points - centre).T
        gram.diagonal().add_(gram.diagonal().mean().clamp(min=1e-12))
        self.weight = (points - centre).T @ torch.linalg.solve(gram, targets - level)
        self.bias = level - centre @ self.weight

    def forward(self, outputs: Outputs) -> Tensor:
        return (outputs.joined_features @ self.weight + self.bias).relu().minimum(self.most)


class OutlierLikeness(Detector):
    """Kernel ridge regression: about 1 near an outlier of any kind, 0 near a known image."""

    reason = "it resembles the examples to refuse"
    centre: Tensor
    bank: Tensor
    weights: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        known = _bounded(outputs.joined_features)
        self.register_buffer("centre", known.mean(dim=0))
        self.register_buffer("bank", normalize(known - self.centre))

    def fit_outliers(self, outputs: Outputs) -> None:
        known, outliers = self.bank, normalize(_bounded(outputs.joined_features) - self.centre)
        self.bank = torch.cat([known, outliers])
        kernel = (self.bank @ self.bank.T - 1).exp()
        kernel.diagonal().add_(_KERNEL_RIDGE)
        is_outlier = torch.arange(len(kernel), device=kernel.device) >= len(known)
        self.register_buffer("weights", torch.linalg.solve(kernel, is_outlier.float()))

    def forward(self, outputs: Outputs) -> Tensor:
        cosines = normalize(outputs.joined_features - self.centre) @ self.bank.T
        return (cosines - 1).exp() @ self.weights


def _bounded(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // _MOST_IN_KERNEL)]
