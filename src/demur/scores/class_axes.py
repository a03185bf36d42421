"""Scores from the class means and the main directions in which images vary around them.

Their state and their fitting time grow with the features, not with the square of anything.
"""

import torch
from torch import Tensor

from demur.base.directions import main_directions
from demur.features.outputs import Outputs
from demur.scores.detector import FAR_FROM_CLASSES, WEAK_EVIDENCE, Detector

_DIRECTIONS = 192
_TO_ZERO, _TO_OUTLIERS = 0.1, 0.2


class _Whitened(Detector):
    """Sees unit features with the covariance (1 - shrinkage) S + shrinkage (tr S / d) I taken out,
    where S is the classes' shared covariance along its 192 main directions."""

    shrinkage: float
    centre: Tensor  # of the class means, so that a large class does not drag it
    directions: Tensor
    damping: Tensor
    unit: Tensor
    means: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        points = outputs.unit_features
        _, index, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = points.new_zeros(len(counts), points.shape[1]).index_add_(0, index, points)
        means = sums / counts[:, None]
        residuals = points - means[index]
        variances, directions = main_directions(residuals, _DIRECTIONS)
        floor = self.shrinkage * residuals.square().mean().clamp(min=1e-12)
        kept = (floor / ((1 - self.shrinkage) * variances + floor)).sqrt()
        self.register_buffer("centre", means.mean(dim=0))
        self.register_buffer("directions", directions)
        self.register_buffer("damping", 1 - kept)
        self.register_buffer("unit", floor.sqrt())
        self.register_buffer("means", self.whitened(means))

    def whitened(self, points: Tensor) -> Tensor:
        centred = points - self.centre
        along = centred @ self.directions
        return (centred - (along * self.damping) @ self.directions.T) / self.unit


class ClassAxis(_Whitened):
    """Minus how far an image lies along the whitened direction of its likeliest class."""

    reason = WEAK_EVIDENCE
    shrinkage = 0.3

    def forward(self, outputs: Outputs) -> Tensor:
        axes = torch.nn.functional.normalize(self.means)
        return -(self.whitened(outputs.unit_features) @ axes.T).amax(dim=1)


class ShiftedAxis(ClassAxis):
    """The same, with the axes' start moved part of the way to zero, and to any outliers.

    From the classes' own centre an axis tells only one class from the others. From here it also
    asks for what they have in common.
    """

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        super().fit(outputs, labels)
        self._move_start(-_TO_ZERO * self.centre)

    def fit_outliers(self, outputs: Outputs) -> None:
        of_classes = self.centre / (1 - _TO_ZERO)
        self._move_start(_TO_OUTLIERS * (outputs.unit_features.mean(dim=0) - of_classes))

    def forward(self, outputs: Outputs) -> Tensor:
        # More images shorten the axes, so the final model would score known images higher than
        # the folds that set its threshold. The root of the length evens that; all of it overshoots.
        length = self.means.norm(dim=1).mean().clamp(min=1e-12)
        return super().forward(outputs) / length.sqrt()

    def _move_start(self, step: Tensor) -> None:
        start = self.centre + step
        self.means, self.centre = self.means - self.whitened(start), start


class ClassDistance(_Whitened):
    """The squared whitened distance to the nearest class mean."""

    reason = FAR_FROM_CLASSES
    shrinkage = 0.9

    def forward(self, outputs: Outputs) -> Tensor:
        white = self.whitened(outputs.unit_features)
        closest = (2 * white @ self.means.T - self.means.square().sum(dim=1)).argmax(dim=1)
        return (white - self.means[closest]).square().sum(dim=1)
