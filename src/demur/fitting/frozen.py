"""A frozen backbone: features extracted once, then a head and a score."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from demur.base.devices import use_bf16
from demur.base.messages import say
from demur.base.progress import progress
from demur.data import splits
from demur.fitting import budget
from demur.fitting.cross_fit import FoldModel, Makers, needs_of
from demur.fitting.detectors import fit_detectors, makers_of
from demur.fitting.feature_cache import FeatureCache
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.plan import Plan
from demur.fitting.strategy import FitResult
from demur.metrics.detection import auroc
from demur.networks.network import Network, NetworkSpec
from demur.networks.timm_backbone import LAST_FOUR, WITH_PATCHES
from demur.scores.detector import TestViews
from demur.scores.outputs import Needs, Outputs
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.training.linear_head import fit_head

DEFAULT_SCORE = "logit2-knn-mahalanobis"
CANDIDATE_SCORES = (DEFAULT_SCORE, "logit-knn", "logit-knn-mahalanobis")
LEAST_GAIN = 0.003  # of AUROC, before a costlier candidate displaces an earlier one
_MOST_TRIALS = 8
_MOST_TRIAL_IMAGES = 3000


class Candidate(NamedTuple):
    side: int
    readout: tuple[str, ...]
    score: str


class FrozenStrategy:
    refits_quickly = True

    def __init__(self, plan: Plan) -> None:
        assert plan.source is not None
        self.plan, self.source = plan, plan.source
        self.caches: dict[int, FeatureCache] = {}

    def fit(self, inputs: TrainingInputs) -> FitResult:
        score = inputs.options.score or DEFAULT_SCORE
        chosen = Candidate(inputs.preprocess.height, self._readouts(inputs)[0], score)
        if inputs.options.recipe != "best":
            return self.fit_as(inputs, chosen)
        if len(inputs.classes) < 3 or not make_detector(score, _views(inputs)).can_cross_fit:
            say("Choosing needs three classes and a score of the last features; using the default.")
            return self.fit_as(inputs, chosen)
        trials = self.try_candidates(inputs)
        usual = trials[chosen]
        for candidate, result in trials.items():
            chosen = candidate if result >= trials[chosen] + LEAST_GAIN else chosen
        say(
            f"Chose {chosen.score} on {', '.join(chosen.readout) or 'the last features'} at "
            f"{chosen.side} pixels: AUROC {trials[chosen]:.1%} with classes left out, against "
            f"{usual:.1%} for the default."
        )
        tried = [{**candidate._asdict(), "auroc": result} for candidate, result in trials.items()]
        return self.fit_as(inputs, chosen, candidates=tried)

    def fit_as(self, inputs: TrainingInputs, chosen: Candidate, **details: object) -> FitResult:
        inputs = inputs.resized(chosen.side)
        extractor, views = self._extractor(inputs, chosen.readout), _views(inputs)
        detector = make_detector(chosen.score, views, extractor.networks)
        split = inputs.cross_fitted_split() if detector.can_cross_fit else inputs.held_out_split()
        features = extractor.all(split.fit, Needs(), "Extracting features").features
        labels = extractor.labels(split.fit.labels)
        extractor.networks[0].head = fit_head(features, labels, len(inputs.classes))
        fitted = fit_detectors(extractor, [chosen.score], views, split, inputs.options)
        description = {**self.plan.as_record(), **details}
        return FitResult(inputs, extractor, split, fitted[chosen.score], description)

    def try_candidates(self, inputs: TrainingInputs) -> dict[Candidate, float]:
        """Each candidate's mean AUROC for catching a class that it was fitted without."""
        options = inputs.options
        results: dict[Candidate, float] = {}
        for sized in map(inputs.resized, self._sides(inputs)):
            rows = splits.spread_sample(sized.images.labels, _MOST_TRIAL_IMAGES)
            sample, side = sized.images.subset(rows), sized.preprocess.height
            folds = splits.folds(sample, options.folds, options.seed)
            makers = makers_of(
                [options.score] if options.score else CANDIDATE_SCORES, _views(sized)
            )
            for readout in self._readouts(sized):
                outputs = self._extractor(sized, readout).all(sample, needs_of(makers), "Features")
                found = _left_out_auroc(outputs, sample.labels, folds, makers, options.seed)
                results |= {Candidate(side, readout, name): found[name] for name in makers}
        return results

    def _sides(self, inputs: TrainingInputs) -> list[int]:
        options, usual = inputs.options, inputs.preprocess.height
        sides = [usual] if options.size is not None else [usual, usual * 3 // 2]
        if options.minutes is None or sides[-1] in self.caches:
            return sides
        each = sum(budget.seconds_per_image(self.source, side, inputs.device) for side in sides)
        latest_start = inputs.started + options.minutes * 60 - each * len(inputs.images)
        return sides if distributed.from_first(lambda: time.monotonic() < latest_start) else [usual]

    def _readouts(self, inputs: TrainingInputs) -> list[tuple[str, ...]]:
        return [LAST_FOUR, (), WITH_PATCHES] if self._cache(inputs).network.has_tokens else [()]

    def _cache(self, inputs: TrainingInputs) -> FeatureCache:
        side, options = inputs.preprocess.height, inputs.options
        if side not in self.caches:
            network = Network.from_timm(self.source, NetworkSpec("", 2, (side, side), frozen=True))
            network.to(inputs.device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
            bf16 = options.precision == "bf16" and use_bf16("bf16", inputs.device)
            self.caches[side] = FeatureCache(network, options.cache, bf16)
        return self.caches[side]

    def _extractor(self, inputs: TrainingInputs, readout: tuple[str, ...]) -> Extractor:
        cache = self._cache(inputs)
        return Extractor([cache.network.variant(readout, len(inputs.classes))], cache, cache.bf16)


def _views(inputs: TrainingInputs) -> TestViews:
    size, options = inputs.preprocess.shape[:2], inputs.options
    return TestViews.of(size, options.flips, count=options.views)


@torch.no_grad()
def _left_out_auroc(
    outputs: Outputs, labels: np.ndarray, folds: np.ndarray, makers: Makers, seed: int
) -> dict[str, float]:
    left_out = np.random.default_rng(seed).permutation(labels.max() + 1)[:_MOST_TRIALS]
    found = defaultdict(list)
    with progress("Leaving classes out", len(left_out)) as advance:
        for trial, unknown in enumerate(left_out):
            # Two of the five folds are held out, and each trial takes the next two.
            is_held = (folds + trial) % (folds.max() + 1) < max(1, folds.max() // 2)
            for name, area in _trial(outputs, labels, labels == unknown, is_held, makers).items():
                found[name].append(area)
            advance(1)
    return {name: float(np.mean(found[name] or 0.5)) for name in makers}


def _trial(
    outputs: Outputs, labels: np.ndarray, is_new: np.ndarray, is_held: np.ndarray, makers: Makers
) -> dict[str, float]:
    is_fitted, is_known = ~is_new & ~is_held, ~is_new & is_held
    if not (is_fitted.any() and is_known.any() and is_new.any()):
        return {}
    fitted, known, new = (outputs.rows(torch.from_numpy(m)) for m in (is_fitted, is_known, is_new))
    classes, targets = np.unique(labels[is_fitted], return_inverse=True)
    device = fitted.select(Needs()).features.device
    model = FoldModel.on(fitted, torch.from_numpy(targets).to(device), len(classes), makers)
    areas = {}
    for name, detector in model.detectors.items():
        of_known, of_new = model.raw(name, known)[0], model.raw(name, new)[0]
        detector.set_scales(of_known)
        areas[name] = auroc(*(detector.combine(raw).cpu().numpy() for raw in (of_known, of_new)))
    return areas
