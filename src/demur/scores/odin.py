"""Scores of the image after a gradient step, in pixel units from 0 to 1."""

import torch
from torch import Tensor

from demur.augment.fixed_views import View
from demur.features.outputs import Needs, Nudge, Outputs
from demur.scores.detector import TORN, WEAK_EVIDENCE, Detector

TEMPERATURE = 1000.0
SEARCHED_STEPS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)


def _softened(logits: Tensor) -> Tensor:
    """1 - C max softmax(z / T). At this T every softmax is near 1/C; this keeps the digits."""
    return (
        1 - (logits.double() / TEMPERATURE).softmax(dim=1).amax(dim=1) * logits.shape[1]
    ).float()


class Odin(Detector):
    """ODIN (Liang et al. 2018) with T = 1000 and a step of 0.0012."""

    reason = TORN
    needs = Needs(also=(Nudge(0.0012, TEMPERATURE),))

    def forward(self, outputs: Outputs) -> Tensor:
        return _softened(outputs.at(self.needs.also[0]).logits)


class SearchedOdin(Detector):
    """ODIN* (Hsu et al. 2020): the step that makes held-out known images look most known."""

    reason = TORN
    temperature: float | None = TEMPERATURE
    choice: Tensor

    @property
    def tune_needs(self) -> Needs:
        return Needs(also=tuple(Nudge(step, self.temperature) for step in SEARCHED_STEPS))

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        chosen = int(self._buffers.get("choice", 0))  # type: ignore[arg-type]
        return Needs(also=self.tune_needs.also[chosen : chosen + 1])

    def tune(self, outputs: Outputs) -> None:
        means = [self.measure(outputs, nudge).mean() for nudge in self.tune_needs.also]
        self.register_buffer("choice", torch.stack(means).argmin())

    def measure(self, outputs: Outputs, nudge: View | Nudge) -> Tensor:
        return _softened(outputs.at(nudge).logits)

    def forward(self, outputs: Outputs) -> Tensor:
        return self.measure(outputs, self.needs.also[0])


class GeneralisedOdin(SearchedOdin):
    """G-ODIN (Hsu et al. 2020): 1 - the largest cosine, after the searched step on that cosine."""

    reason = WEAK_EVIDENCE
    temperature = None
    required_head = "cosine"

    def measure(self, outputs: Outputs, nudge: View | Nudge) -> Tensor:
        return 1 - outputs.at(nudge).extra["cosine"].amax(dim=1)
