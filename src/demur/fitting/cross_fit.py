"""Cross-fitting on frozen features: every image is scored by a head and a detector that never
saw it, so all the images can calibrate and all can train."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from demur.augment.fixed_views import PLAIN
from demur.calibration.conformal import finite
from demur.calibration.splits import spread_sample
from demur.calibration.temperature import fit_temperature
from demur.features.outputs import Needs, Outputs
from demur.model.rule import Evidence
from demur.scores.corrections import CORRUPTION, OUTLIERS, CorruptionEstimate
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.readouts import CorruptedViews
from demur.scores.registry import build
from demur.scores.spec import ScoreSpec
from demur.training.linear_head import fit_head

MOST_FITTED = 50_000  # training images that a score is fitted on; the cap of the neighbour bank
_ROWS_AT_ONCE = 2048
_MOST_FORGIVEN, _LIKENESS_WEIGHT = 3, 15  # standard deviations of known images' scores


def uncorrected(detector: Ensemble, raw: Tensor) -> Tensor:
    kept = [term.detector not in (CORRUPTION, OUTLIERS) for term in detector.spec.terms]
    return detector.contributions(raw)[:, kept].sum(dim=1)


def needs_of(specs: Sequence[ScoreSpec], views: TestViews) -> Needs:
    detectors = [build(spec, views) for spec in specs]
    return Needs.union(
        [needs for one in detectors for needs in (one.needs, one.fit_needs, Needs())]
    )


def fit_heads(
    outputs: Outputs, labels: Tensor, classes: int, stands_for: int | None = None
) -> list[nn.Linear]:
    """One for each network."""
    each = (outputs.select(Needs(network=k)) for k in range(len(outputs.linear_heads)))
    return [fit_head(one.features, labels, classes, stands_for) for one in each]


@dataclass(frozen=True)
class FoldModel:
    """Heads, and detectors fitted on the same images."""

    heads: Sequence[nn.Linear]
    detectors: dict[str, Ensemble]

    @classmethod
    def on(
        cls,
        outputs: Outputs,
        labels: Tensor,
        heads: Sequence[nn.Linear],
        specs: Sequence[ScoreSpec],
        views: TestViews,
        outliers: Outputs | None = None,
        corrupted: CorruptedViews | None = None,
    ) -> "FoldModel":
        if len(labels) > MOST_FITTED:
            sample = torch.from_numpy(spread_sample(labels.cpu().numpy(), MOST_FITTED))
            outputs, labels = outputs.rows(sample), labels[sample]
            corrupted = corrupted and corrupted.among(sample)
        seen, detectors = (
            outputs.with_head(*heads),
            {spec.name: build(spec, views) for spec in specs},
        )
        for detector in detectors.values():
            detector.fit(seen, labels, corrupted)
            if outliers is not None:
                detector.fit_outliers(outliers.with_head(*heads))
        return cls(heads, detectors)

    def raw(self, name: str, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """The detector's parts before scaling, and the logits."""
        detector, seen = self.detectors[name], outputs.with_head(*self.heads)
        starts = range(0, len(seen.passes[0, PLAIN].features), _ROWS_AT_ONCE)
        pieces = (detector.raw_and_logits(seen.rows(slice(k, k + _ROWS_AT_ONCE))) for k in starts)
        raw, logits = map(torch.cat, zip(*pieces, strict=True))
        return raw, logits


class CrossFit:
    @torch.no_grad()
    def __init__(
        self,
        outputs: Outputs,
        labels: Tensor,
        folds: np.ndarray,
        specs: Sequence[ScoreSpec],
        views: TestViews,
        final_heads: Sequence[nn.Linear],
        outliers: Outputs | None = None,
        corrupted: CorruptedViews | None = None,
    ) -> None:
        self.outputs, self.labels = outputs, labels
        self.folds = torch.from_numpy(folds).to(labels.device)
        classes, self.by_fold = final_heads[0].out_features, []
        others = [self.folds != fold for fold in range(folds.max() + 1)]
        for rows in others:
            seen = outputs.rows(rows)
            heads = final_heads  # readouts name the class themselves
            if not all(spec.readouts for spec in specs):
                heads = fit_heads(seen, labels[rows], classes, stands_for=len(labels))
            further = outliers, corrupted and corrupted.among(rows)
            self.by_fold.append(FoldModel.on(seen, labels[rows], heads, specs, views, *further))
        self.final = FoldModel.on(outputs, labels, final_heads, specs, views, outliers, corrupted)
        present = torch.stack([labels[rows].bincount(minlength=classes) > 0 for rows in others])
        self.learnable = present[self.folds, labels]
        for spec in specs:
            if corrupted is not None and spec.has(CORRUPTION):
                self._learn_corruption(spec.name, corrupted)

    @torch.no_grad()
    def tune(self, name: str) -> Evidence:
        """Sets the final detector's scales, and returns every image's out-of-fold score."""
        detector = self.final.detectors[name]
        raw, logits = self._out_of_fold(name, self.outputs, self.folds)
        detector.set_scales(raw)
        weight = _LIKENESS_WEIGHT * float(uncorrected(detector, raw).std().nan_to_num())
        terms = (
            replace(t, weight=weight) if t.detector == OUTLIERS else t for t in detector.spec.terms
        )
        detector.spec = replace(detector.spec, terms=tuple(terms))
        return Evidence(finite(detector.combine(raw), logits), logits)

    def _learn_corruption(self, name: str, views: CorruptedViews) -> None:
        """Each fold's model learns from the other folds' images alone."""
        self.tune(name)
        corrupted, rows = views.outputs, views.of_image >= 0
        final, folds = self.final.detectors[name], self.folds[rows]
        spread = uncorrected(final, self._out_of_fold(name, self.outputs, self.folds)[0]).std()
        clean = self.outputs.rows(rows)
        before, after = (self._out_of_fold(name, one, folds)[0] for one in (clean, corrupted))
        rise = (uncorrected(final, after) - uncorrected(final, before)).nan_to_num(0, 0, 0)
        for fold, model in enumerate([*self.by_fold, self.final]):
            detector, seen = model.detectors[name], folds != fold
            (estimate,) = (one for one in detector.terms if isinstance(one, CorruptionEstimate))
            if seen.any():
                one, other = (detector.features(each)[seen] for each in (clean, corrupted))
                estimate.fit_rise(one, other, rise[seen], _MOST_FORGIVEN * spread.nan_to_num())

    def temperature(self, logits: Tensor) -> float:
        """From the out-of-fold logits of the images whose class their fold had seen."""
        rows = self.learnable
        return fit_temperature(logits[rows], self.labels[rows]) if rows.any() else 1.0

    @torch.no_grad()
    def score_versions(self, name: str, outputs: Outputs, rows: np.ndarray) -> Evidence:
        """Altered versions of the images at `rows`, each scored by the fold that left it out."""
        raw, logits = self._out_of_fold(name, outputs, self.folds[rows])
        return Evidence(finite(self.final.detectors[name].combine(raw), logits), logits)

    @torch.no_grad()
    def on_scale_of(self, other: "CrossFit", name: str) -> Tensor:
        """Every image's out-of-fold score before any adjustment, on the other's scales."""
        raw, logits = self._out_of_fold(name, self.outputs, self.folds)
        return finite(uncorrected(other.final.detectors[name], raw), logits)

    def _out_of_fold(self, name: str, outputs: Outputs, folds: Tensor) -> tuple[Tensor, Tensor]:
        parts = [
            self.by_fold[f].raw(name, outputs.rows(folds == f)) for f in folds.unique().tolist()
        ]
        back = folds.argsort(stable=True).argsort()
        raw, logits = (torch.cat(column)[back] for column in zip(*parts, strict=True))
        return raw, logits
