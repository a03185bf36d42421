"""Fitting detectors and calibrating their rules, by cross-fitting or on held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import nn

from demur.base.options import TrainOptions
from demur.calibration import splits
from demur.calibration.class_offsets import fit_class_offsets
from demur.calibration.splits import CrossFitSplit, HeldOutSplit, Split, spread_sample, units
from demur.calibration.temperature import fit_temperature
from demur.datasets.store import DecodedImages
from demur.features.outputs import Needs
from demur.fitting.cross_fit import MOST_FITTED, CrossFit, fit_heads, needs_of
from demur.fitting.features import Extractor
from demur.fitting.threshold import calibration_on
from demur.model.rule import DecisionRule, Evidence
from demur.scores.corrections import CORRUPTION, OUTLIERS
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.readouts import CorruptedViews
from demur.scores.registry import build, frozen_count, plain_needs, preset
from demur.scores.spec import ScoreSpec, ScoreTerm

MOST_TUNED = 1000
_MOST_CORRUPTED = 800


@dataclass(frozen=True, eq=False)
class FittedDetector:
    score: str
    views: TestViews
    rule: DecisionRule
    held_out: Evidence  # on split.calibrate
    cross_fit: CrossFit | None
    out_of_fold: Evidence | None = None  # on split.fit, where it was cross-fitted


def corrected(spec: ScoreSpec, options: TrainOptions, has_outliers: bool) -> ScoreSpec:
    # A linear correction is fair only on the scale of normal ranks.
    if options.wear and spec.terms[0].scale == "rank":
        spec = spec.plus(ScoreTerm(CORRUPTION, -1))
    return spec.plus(ScoreTerm(OUTLIERS, scale="excess")) if has_outliers else spec


def fit_network_heads(extractor: Extractor, images: DecodedImages) -> None:
    """Of frozen networks, for the scores that read a network's own logits."""
    outputs = extractor.remembered(images, plain_needs(extractor.networks))
    heads = fit_heads(outputs, extractor.labels(images.labels), extractor.networks[0].spec.classes)
    for network, head in zip(extractor.networks, heads, strict=True):
        network.head = head


@torch.no_grad()
def fit_detectors(
    extractor: Extractor,
    scores: Sequence[ScoreSpec | str],
    views: TestViews,
    split: Split,
    options: TrainOptions,
    outliers: DecodedImages | None = None,
) -> dict[str, FittedDetector]:
    """A name stands for its preset."""
    count = frozen_count(extractor.networks)
    specs = [preset(one, count) if isinstance(one, str) else one for one in scores]
    cross_fit, out_of_fold = None, {}
    if isinstance(split, CrossFitSplit):
        specs = [corrected(spec, options, outliers is not None) for spec in specs]
        cross_fit = cross_fit_on(extractor, specs, views, split.fit, options, outliers)
        detectors = cross_fit.final.detectors
        out_of_fold = {name: cross_fit.tune(name) for name in detectors}
        temperatures = {name: cross_fit.temperature(out_of_fold[name].logits) for name in detectors}
    else:
        detectors = {spec.name: build(spec, views) for spec in specs}
        _fit(extractor, [detector for detector in detectors.values() if detector.fits], split)
        temperatures = _tune(extractor, detectors, split)
    held_out = extractor.evidence(detectors, split.calibrate) if split.is_exact else out_of_fold
    labels, rate, fitted = extractor.labels(split.calibrate.labels), options.false_alarm, {}
    groups = units(split.calibrate)
    for name, evidence in held_out.items():
        class_offsets = fit_class_offsets(*evidence, labels, groups, temperatures[name], rate)
        calibration = calibration_on(evidence.less(class_offsets), split.calibrate, rate)
        rule = DecisionRule(detectors[name], temperatures[name], calibration, rate, class_offsets)
        fitted[name] = FittedDetector(name, views, rule, evidence, cross_fit, out_of_fold.get(name))
    return fitted


def cross_fit_on(
    extractor: Extractor,
    specs: Sequence[ScoreSpec],
    views: TestViews,
    images: DecodedImages,
    options: TrainOptions,
    outliers: DecodedImages | None,
) -> CrossFit:
    """On frozen networks whose heads are fitted."""
    needs, corrupted = needs_of(specs, views), None
    outputs = extractor.remembered(images, needs)
    if any(spec.has(CORRUPTION) for spec in specs):
        rows = _rows_to_corrupt(images)
        found = extractor.remembered(images.subset(rows), needs, is_corrupted=True)
        corrupted = CorruptedViews.of(found, extractor.labels(rows), len(images))
    return CrossFit(
        outputs,
        extractor.labels(images.labels),
        splits.folds(images, options.folds, options.seed),
        specs,
        views,
        [cast(nn.Linear, network.linear_head()) for network in extractor.networks],
        None if outliers is None else extractor.remembered(outliers, needs),
        corrupted,
    )


def corrupted_count(images: int) -> int:
    return min(images // 2, _MOST_CORRUPTED)


def _rows_to_corrupt(images: DecodedImages) -> np.ndarray:
    """About half. Each image's hash decides, so other images never change the choice."""
    rows = np.argsort(images.keys, kind="stable")
    return np.sort(rows[: max(2, (images.keys < b"8").sum())][:_MOST_CORRUPTED])


def _fit(extractor: Extractor, learners: Sequence[Ensemble], split: HeldOutSplit) -> None:
    if not learners:
        return
    sample = split.fit.subset(spread_sample(split.fit.labels, MOST_FITTED))
    labels = extractor.labels(sample.labels)
    needs = Needs.union([detector.fit_needs for detector in learners])
    for outputs, rows in extractor.batches(sample, needs, "Fitting the score"):
        for detector in learners:
            detector.observe(outputs, labels[rows])
    for detector in learners:
        detector.finish()


def _tune(
    extractor: Extractor, detectors: Mapping[str, Ensemble], split: HeldOutSplit
) -> dict[str, float]:
    """Sets each detector's scales, and returns its temperature."""
    sample = split.tune.subset(spread_sample(split.tune.labels, MOST_TUNED))
    needs = Needs.union([detector.tune_needs for detector in detectors.values()])
    outputs, temperatures = extractor.all(sample, needs, "Tuning"), {}
    for name, detector in detectors.items():
        seen = outputs.select(detector.tune_needs)
        detector.tune(seen)
        temperatures[name] = fit_temperature(seen.logits, extractor.labels(sample.labels))
    return temperatures
