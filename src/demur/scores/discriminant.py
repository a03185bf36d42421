"""Shrunk linear discriminant analysis, and measures of how badly a point fits a class."""

import torch
from torch import Tensor, nn

from demur.base.directions import main_directions

MEASURES = ("axis", "distance", "span", "axis-bearing", "distance-bearing", "span-bearing")
# Tuned, by leaving classes out of the training parts of the six sets in docs/results.md.
_DIRECTIONS = 192
_RIDGE, _DISTANCE_RIDGE = 3e-4, 2e-3  # as shares of the variance within classes
_LEAST_STEP = 0.1  # of that variance too; a point at its class's mean has no bearing
_TO_ZERO, _TO_OUTLIERS = 0.1, 0.2  # how far the axes' start moves from the classes' centre

_MOST_SPANNED = 512
_ABSENT = 1e4  # the span distance to a class without images


class Discriminant(nn.Module):
    """Points are whitened by S + ridge tr(S) I, with S the covariance within classes along its
    main directions. Against a class, it then measures:

    - `axis`: minus how far the point lies along the class's direction;
    - `distance`: the squared Mahalanobis distance to the class's mean;
    - `span`: that distance within the span of the class means, where the classes differ. Its
      unit is their mean squared distance from their centre, so more images hardly move it.

    A measure's bearing is what a step of length 1 from the class's mean towards the point adds to
    it. An odd image of the class lies far off too, but a new kind leaves it as other classes do.
    """

    centre: Tensor  # of the class means, so that a large class does not drag it
    means: Tensor  # (classes, features), less the centre
    directions: Tensor  # (features, directions)
    shares: Tensor  # of the variance within classes, along each direction
    variance: Tensor
    absent: Tensor
    basis: Tensor  # (features, dimensions of the span), whitening included
    spanned: Tensor  # (classes, dimensions of the span)
    start: Tensor  # of the axes
    axes: Tensor  # (classes, features)

    def fit(self, points: Tensor, labels: Tensor, classes: int) -> None:
        counts = labels.bincount(minlength=classes)
        is_present = counts > 0
        means = points.new_zeros(classes, points.shape[1]).index_add_(0, labels, points)
        means /= counts.clamp(min=1)[:, None]
        residuals, centre = points - means[labels], means[is_present].mean(dim=0)
        variances, directions = main_directions(residuals, _DIRECTIONS)
        variance = residuals.square().sum(dim=1).mean().clamp(min=1e-8)
        self._keep(
            centre=centre,
            means=(means - centre) * is_present[:, None],
            directions=directions,
            shares=variances / variance,
            variance=variance,
            absent=_ABSENT * ~is_present,
        )
        white = self._whitened(self.means[is_present])
        basis = main_directions(white, min(max(1, len(white) - 1), _MOST_SPANNED))[1]
        spread = white.square().sum(dim=1).mean().clamp(min=1).sqrt()
        basis = self._whitened(basis.T).T.contiguous() / spread
        self._keep(basis=basis, spanned=self.means @ basis)
        self._start_axes_at(-_TO_ZERO * centre)

    def fit_outliers(self, points: Tensor) -> None:
        self._start_axes_at(self.start + _TO_OUTLIERS * (points.mean(dim=0) - self.centre))

    def spans(self, points: Tensor) -> Tensor:
        """(N, classes): `span` for every class."""
        spanned = (points - self.centre) @ self.basis
        lengths = spanned.square().sum(dim=1, keepdim=True) + self.spanned.square().sum(dim=1)
        return lengths - 2 * spanned @ self.spanned.T + self.absent

    def residuals(self, points: Tensor, classes: Tensor) -> Tensor:
        """Each point less its class's mean, whitened. `distance` is their squared length."""
        return self._whitened(self._steps(points, classes), _DISTANCE_RIDGE)

    def forward(self, points: Tensor, classes: Tensor) -> Tensor:
        """(N, measures), each point against one class. They are taken from differences, since
        expanded squares cancel badly in float32."""
        steps, axes = self._steps(points, classes), self.axes[classes]
        back = -(steps * axes).sum(dim=1)
        axis = back + ((self.start - self.means[classes]) * axes).sum(dim=1)
        distance = self._whitened(steps, _DISTANCE_RIDGE).square().sum(dim=1)
        span = (steps @ self.basis).square().sum(dim=1)
        squared = steps.square().sum(dim=1) + _LEAST_STEP * self.variance
        bearings = back / squared.sqrt(), distance / squared, span / squared
        return torch.stack([axis, distance, span, *bearings], dim=1)

    def _steps(self, points: Tensor, classes: Tensor) -> Tensor:
        return points - self.centre - self.means[classes]

    def _start_axes_at(self, start: Tensor) -> None:
        """From the classes' own centre an axis tells only one class from the others. From nearer
        to zero it also asks for what they have in common."""
        white = self._whitened(self.means - start)
        lengths = white.norm(dim=1, keepdim=True).clamp(min=1e-6)
        # More images shorten the axes; the root of the length evens that out.
        unit = lengths[self.absent == 0].mean().sqrt()
        self._keep(start=start, axes=self._whitened(white / lengths) / unit)

    def _whitened(self, rows: Tensor, ridge: float = _RIDGE) -> Tensor:
        damping = 1 - (ridge / (self.shares + ridge)).sqrt()
        damped = rows - (rows @ self.directions * damping) @ self.directions.T
        return damped / (ridge * self.variance).sqrt()

    def _keep(self, **state: Tensor) -> None:
        for name, values in state.items():
            self.register_buffer(name, values)
