"""One score on each of several frozen backbones, added up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews
from demur.scores.fused import Standardised


class Summed(Detector):
    """The members' scores are standardised first. The class comes from their mean logits."""

    def __init__(self, setup: TestViews, members: Sequence[Detector]) -> None:
        super().__init__(setup)
        self.members = cast(Sequence[Detector], nn.ModuleList(members))
        self.scales = cast(Sequence[Standardised], nn.ModuleList(Standardised() for _ in members))
        self.needs = _on_each(members[0].needs, len(members))
        self.fit_needs = _on_each(members[0].fit_needs, len(members))

    @property
    def can_cross_fit(self) -> bool:
        return self.members[0].can_cross_fit

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        if not self.can_cross_fit:
            return "reads more than the last features, so it takes only one backbone"
        return self.members[0].obstacle(networks[:1])

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        for index, member in enumerate(self.members):
            member.fit(outputs.of_network(index).select(member.fit_needs), labels)

    def fit_outliers(self, outputs: Outputs) -> None:
        for index, member in enumerate(self.members):
            member.fit_outliers(outputs.of_network(index).select(member.fit_needs))

    def logits(self, outputs: Outputs) -> Tensor:
        each = [one.logits(outputs.of_network(index)) for index, one in enumerate(self.members)]
        return torch.stack(each).mean(dim=0)

    def raw(self, outputs: Outputs) -> Tensor:
        each = [one.raw(outputs.of_network(index)) for index, one in enumerate(self.members)]
        return torch.cat(each, dim=1)

    def set_scales(self, raw: Tensor) -> None:
        for member, scale, own in self._shares(raw):
            member.set_scales(own)
            scale.fit(member.combine(own))

    def combine(self, raw: Tensor) -> Tensor:
        terms = [scale(member.combine(own)) for member, scale, own in self._shares(raw)]
        return torch.stack(terms).sum(dim=0)

    def forward(self, outputs: Outputs) -> Tensor:
        return self.combine(self.raw(outputs))

    def _shares(self, raw: Tensor) -> list[tuple[Detector, Standardised, Tensor]]:
        return list(zip(self.members, self.scales, raw.chunk(len(self.members), 1), strict=True))


def _on_each(needs: Needs, count: int) -> Needs:
    parts = [replace(one, network=k, parts=()) for k in range(count) for one in needs.flat()]
    return Needs(views=needs.views, parts=tuple(parts))
