"""Cross-fitting on frozen features: every image is scored by a head and a detector that never
saw it, so all the images can calibrate and all can train."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from demur.calibration.conformal import finite
from demur.calibration.temperature import fit_temperature
from demur.data.splits import spread_sample
from demur.model.rule import Evidence
from demur.scores.detector import Detector
from demur.scores.outputs import Needs, Outputs
from demur.training.linear_head import fit_head

Makers = Mapping[str, Callable[[], Detector]]
MOST_FITTED = 50_000  # training images that a score is fitted on; the cap of the neighbour bank
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class FoldModel:
    """A head, and detectors fitted on the same images."""

    head: nn.Linear
    detectors: dict[str, Detector]

    @classmethod
    def on(
        cls,
        outputs: Outputs,
        labels: Tensor,
        classes: int,
        makers: Makers,
        head: nn.Linear | None = None,
        stands_for: int | None = None,
    ) -> "FoldModel":
        head = head or fit_head(outputs.select(Needs()).features, labels, classes, stands_for)
        sample = torch.from_numpy(spread_sample(labels.cpu().numpy(), MOST_FITTED))
        seen = outputs.rows(sample).with_head(head)
        detectors = {name: make() for name, make in makers.items()}
        for detector in detectors.values():
            detector.fit(seen.select(detector.fit_needs), labels[sample])
        return cls(head, detectors)

    def raw(self, name: str, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """The detector's parts before scaling, and the logits."""
        detector, seen = self.detectors[name], outputs.with_head(self.head)
        logits = seen.select(detector.needs).logits
        pieces = (slice(i, i + _ROWS_AT_ONCE) for i in range(0, len(logits), _ROWS_AT_ONCE))
        return torch.cat([detector.raw(seen.rows(rows)) for rows in pieces]), logits


def needs_of(makers: Makers) -> Needs:
    return Needs.union([Needs(), *(make().needs for make in makers.values())])


class CrossFit:
    @torch.no_grad()
    def __init__(
        self,
        outputs: Outputs,
        labels: Tensor,
        folds: np.ndarray,
        classes: int,
        makers: Makers,
        head: nn.Linear | None = None,
    ) -> None:
        self.outputs, self.labels = outputs, labels
        self.folds = torch.from_numpy(folds).to(labels.device)
        others = [self.folds != fold for fold in range(folds.max() + 1)]
        self.by_fold = [
            FoldModel.on(outputs.rows(rows), labels[rows], classes, makers, stands_for=len(labels))
            for rows in others
        ]
        self.final = FoldModel.on(outputs, labels, classes, makers, head)
        present = torch.stack([labels[rows].bincount(minlength=classes) > 0 for rows in others])
        self.learnable = present[self.folds, labels]

    @torch.no_grad()
    def tune(self, name: str) -> Evidence:
        """Sets the final detector's scales, and returns every image's out-of-fold score."""
        detector = self.final.detectors[name]
        raw, logits = self._out_of_fold(name, self.outputs, self.folds)
        detector.set_scales(raw)
        return Evidence(finite(detector.combine(raw), logits), logits)

    def temperature(self, logits: Tensor) -> float:
        """From the out-of-fold logits of the images whose class their fold had seen."""
        rows = self.learnable
        return fit_temperature(logits[rows], self.labels[rows]) if rows.any() else 1.0

    @torch.no_grad()
    def score_versions(self, name: str, outputs: Outputs, rows: np.ndarray) -> Evidence:
        """Altered versions of the images at `rows`, each scored by the fold that left it out."""
        raw, logits = self._out_of_fold(name, outputs, self.folds[rows])
        return Evidence(finite(self.final.detectors[name].combine(raw), logits), logits)

    def _out_of_fold(self, name: str, outputs: Outputs, folds: Tensor) -> tuple[Tensor, Tensor]:
        parts = [
            self.by_fold[f].raw(name, outputs.rows(folds == f)) for f in folds.unique().tolist()
        ]
        back = folds.argsort(stable=True).argsort()
        raw, logits = (torch.cat(column)[back] for column in zip(*parts, strict=True))
        return raw, logits
