"""Fitting detectors and calibrating their rules, by cross-fitting or on held-out images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from demur.base.options import TrainOptions
from demur.calibration.temperature import fit_temperature
from demur.data import splits
from demur.data.splits import Split, spread_sample
from demur.fitting.cross_fit import MOST_FITTED, CrossFit, Makers, needs_of
from demur.fitting.features import Extractor
from demur.model.rule import DecisionRule, Evidence
from demur.scores.detector import Detector, TestViews
from demur.scores.outputs import Needs
from demur.scores.registry import make_detector

MOST_TUNED = 1000


@dataclass(frozen=True, eq=False)
class FittedDetector:
    score: str
    views: TestViews
    rule: DecisionRule
    held_out: Evidence  # on split.calibrate
    cross_fit: CrossFit | None


def makers_of(scores: Sequence[str], views: TestViews) -> Makers:
    return {name: partial(make_detector, name, views) for name in scores}


@torch.no_grad()
def fit_detectors(
    extractor: Extractor,
    scores: Sequence[str],
    views: TestViews,
    split: Split,
    options: TrainOptions,
) -> dict[str, FittedDetector]:
    makers, cross_fit, held_out = makers_of(scores, views), None, {}
    if split.is_cross_fitted:
        cross_fit = CrossFit(
            extractor.all(split.fit, needs_of(makers), "Extracting features"),
            extractor.labels(split.fit.labels),
            splits.folds(split.fit, options.folds, options.seed),
            extractor.networks[0].spec.classes,
            makers,
            extractor.networks[0].linear_head(),
        )
        detectors = cross_fit.final.detectors
        held_out = {name: cross_fit.tune(name) for name in scores}
        temperatures = {name: cross_fit.temperature(held_out[name].logits) for name in scores}
    else:
        detectors = {name: make() for name, make in makers.items()}
        _fit(extractor, [detector for detector in detectors.values() if detector.fits], split)
        temperatures = _tune(extractor, detectors, split)
    if split.calibrate is not split.fit:
        held_out = extractor.evidence(detectors, split.calibrate)
    fitted = {}
    for name, evidence in held_out.items():
        calibration = evidence.calibration()
        rule = DecisionRule(detectors[name], temperatures[name], calibration, options.false_alarm)
        fitted[name] = FittedDetector(name, views, rule, evidence, cross_fit)
    return fitted


def _fit(extractor: Extractor, learners: Sequence[Detector], split: Split) -> None:
    if not learners:
        return
    sample = split.fit.subset(spread_sample(split.fit.labels, MOST_FITTED))
    labels = extractor.labels(sample.labels)
    needs = Needs.union([detector.fit_needs for detector in learners])
    for outputs, rows in extractor.batches(sample, needs, "Fitting the score"):
        for detector in learners:
            detector.observe(outputs.select(detector.fit_needs).pruned(), labels[rows])
    for detector in learners:
        detector.finish()


def _tune(
    extractor: Extractor, detectors: Mapping[str, Detector], split: Split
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
