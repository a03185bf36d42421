"""A detector made of detectors: each part is put on a common scale, and they are added."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from demur.augment.fixed_views import PLAIN, View
from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews

_KNOTS = 33


class Standardised(nn.Module):
    mean: Tensor
    deviation: Tensor

    def fit(self, known: Tensor) -> None:
        self.register_buffer("mean", known.mean())
        self.register_buffer("deviation", known.std().nan_to_num().clamp(min=1e-6))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


class NormalRank(Standardised):
    """The normal quantile of a value's rank among known scores, as a line through 33 knots.

    Past the largest known score it keeps rising, by 1 for each standard deviation. A capped rank
    would let an ordinary second part outvote a plainly foreign image.
    """

    knots: Tensor
    levels: Tensor

    def fit(self, known: Tensor) -> None:
        super().fit(known)
        count = len(known)
        reach = float(torch.special.ndtri(torch.tensor(count / (count + 1), dtype=torch.float64)))
        levels = torch.linspace(-reach, reach, _KNOTS, dtype=torch.float64, device=known.device)
        shares = (torch.special.ndtr(levels) * (count + 1) - 1) / max(count - 1, 1)
        self.register_buffer("knots", known.double().quantile(shares.clamp(0, 1)).float())
        self.register_buffer("levels", levels.float())

    def forward(self, values: Tensor) -> Tensor:
        spans = (self.knots[1:] - self.knots[:-1]).clamp(min=1e-30)
        climbed = ((values[:, None] - self.knots[:-1]) / spans).clamp(0, 1)
        within = self.levels[0] + (climbed * (self.levels[1:] - self.levels[:-1])).sum(dim=1)
        return within + (values - self.knots[-1]).relu() / self.deviation


class Fused(Detector):
    def __init__(
        self,
        setup: TestViews,
        parts: Sequence[tuple[Detector, float]],
        scale: type[Standardised],
        views: tuple[View, ...] = (PLAIN,),
    ) -> None:
        super().__init__(setup)
        self.parts = cast(Sequence[Detector], nn.ModuleList(part for part, _ in parts))
        self.scales = cast(Sequence[Standardised], nn.ModuleList(scale() for _ in parts))
        self.weights = [weight for _, weight in parts]
        for part in self.parts:
            if part.needs.views == (PLAIN,):
                part.needs = replace(part.needs, views=views)
        self.needs = Needs(views=views, parts=tuple(part.needs for part in self.parts))
        self.fit_needs = Needs.union([part.fit_needs for part in self.parts])

    @property
    def can_cross_fit(self) -> bool:
        return all(part.can_cross_fit for part in self.parts)

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        for part in self.parts:
            part.fit(outputs.select(part.fit_needs), labels)

    def fit_outliers(self, outputs: Outputs) -> None:
        for part in self.parts:
            part.fit_outliers(outputs.select(part.fit_needs))

    def tune(self, outputs: Outputs) -> None:
        for part in self.parts:
            part.tune(outputs.select(part.tune_needs))
        self.set_scales(self.raw(outputs))

    def raw(self, outputs: Outputs) -> Tensor:
        return torch.stack([part.score(outputs) for part in self.parts], dim=1)

    def set_scales(self, raw: Tensor) -> None:
        for scale, known in zip(self.scales, raw.unbind(dim=1), strict=True):
            scale.fit(known)

    def combine(self, raw: Tensor) -> Tensor:
        terms = zip(self.weights, self.scales, raw.unbind(dim=1), strict=True)
        return torch.stack([weight * scale(values) for weight, scale, values in terms]).sum(dim=0)

    def forward(self, outputs: Outputs) -> Tensor:
        return self.combine(self.raw(outputs))

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        return next(filter(None, (part.obstacle(networks) for part in self.parts)), None)
