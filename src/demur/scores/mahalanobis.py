"""Distances to class Gaussians with one shared covariance (Lee et al. 2018)."""

import torch
from torch import Tensor, nn

from demur.features.outputs import Needs, Outputs
from demur.scores.detector import FAR_FROM_CLASSES, ODD_TEXTURE, Detector, TestViews

_AMPLE_IMAGES_PER_DIMENSION = 10
_RIDGE = 1e-6


def covariance(residuals: Tensor, shrink: bool) -> Tensor:
    """With `shrink`, the Ledoit-Wolf estimate."""
    count, size = residuals.shape
    sample = residuals.T @ residuals / count
    level = (sample.trace() / size).clamp(min=1e-12)
    share = _RIDGE
    if shrink:
        power = sample.norm() ** 2
        noise = (residuals.square().sum(dim=1).square().mean() - power) / count
        share = float((noise / (power - size * level**2).clamp(min=1e-30)).clamp(_RIDGE, 1))
    sample.mul_(1 - share).diagonal().add_(share * level)
    return sample


class Gaussians(nn.Module):
    centre: Tensor
    whitening: Tensor
    means: Tensor

    def fit(self, points: Tensor, labels: Tensor, shrink: bool | None = None) -> None:
        """By default the covariance is shrunk only where there are too few images for it."""
        if shrink is None:
            shrink = len(points) < _AMPLE_IMAGES_PER_DIMENSION * points.shape[1]
        centre = points.double().mean(dim=0)
        centred = points.double() - centre
        _, index, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = centred.new_zeros(len(counts), points.shape[1]).index_add_(0, index, centred)
        means = sums / counts[:, None]
        factor = torch.linalg.cholesky(covariance(centred - means[index], shrink)).float()
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        self.register_buffer("centre", centre.float())
        self.register_buffer("whitening", whitening.contiguous())
        self.register_buffer("means", means.float() @ whitening)

    def forward(self, points: Tensor) -> Tensor:
        """The squared distance to the closest class."""
        white = (points - self.centre) @ self.whitening
        closest = (2 * white @ self.means.T - self.means.square().sum(dim=1)).argmax(dim=1)
        # Taken again as a difference: the expansion above cancels badly in float32.
        return (white - self.means[closest]).square().sum(dim=1)


class Mahalanobis(Detector):
    """On unit features, with the Ledoit-Wolf covariance."""

    reason = FAR_FROM_CLASSES

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.classes = Gaussians()

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.classes.fit(outputs.unit_features, labels, shrink=True)

    def forward(self, outputs: Outputs) -> Tensor:
        return self.classes(outputs.unit_features)


class RelativeMahalanobis(Detector):
    """Less the distance to one Gaussian over all classes (Ren et al. 2021), on raw features."""

    reason = FAR_FROM_CLASSES

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.classes, self.background = Gaussians(), Gaussians()

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.classes.fit(outputs.features, labels)
        self.background.fit(outputs.features, torch.zeros_like(labels))

    def forward(self, outputs: Outputs) -> Tensor:
        return self.classes(outputs.features) - self.background(outputs.features)


class LayerMahalanobis(Detector):
    """The sum over the stem and each stage, all with weight 1, as the consistency paper runs it."""

    reason = ODD_TEXTURE
    needs = fit_needs = Needs(layers=True)

    def __init__(self, views: TestViews) -> None:
        super().__init__(views)
        self.layers = nn.ModuleList()

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.layers = nn.ModuleList()
        for points in outputs.layers:
            self.layers.append(gaussians := Gaussians())
            gaussians.fit(points, labels)

    def restore(self, state: dict[str, Tensor]) -> None:
        self.layers = nn.ModuleList(Gaussians() for name in state if name.endswith(".means"))
        super().restore(state)

    def forward(self, outputs: Outputs) -> Tensor:
        pairs = zip(self.layers, outputs.layers, strict=True)
        return torch.stack([gaussians(points) for gaussians, points in pairs]).sum(dim=0)
