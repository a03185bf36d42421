"""Good images alone: a frozen backbone, and a bank of their patches."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from demur.base.devices import exact_float32
from demur.base.messages import say
from demur.calibration.conformal import finite, images_needed
from demur.calibration.splits import CrossFitSplit, spread_sample
from demur.datasets.store import DecodedImages
from demur.fitting.detectors import FittedDetector
from demur.fitting.features import Extractor, FeatureMemory
from demur.fitting.inputs import TrainingInputs
from demur.fitting.kept_features import judged, table_of
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.patch_bank import PatchBank, PatchCache, blocks_for_patches
from demur.fitting.planning.plan import Plan
from demur.fitting.strategy import FitResult
from demur.model.heat import HeatMaps
from demur.model.rule import DecisionRule, Evidence
from demur.model.training_features import FITTED, HELD_OUT, TrainingFeatures
from demur.networks.network import Network, NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.patches import worst_mean
from demur.scores.registry import preset

SCORE = "patch-distance"
MOST_IMAGES = 1000
MOST_FOR_HEAT = 400


@dataclass(frozen=True, eq=False)
class OneClassResult(FitResult):
    descriptions: dict[bytes, Tensor] = field(default_factory=dict)  # by each image's key

    def describe(self, images: DecodedImages, rows: np.ndarray) -> Tensor:
        return torch.stack([self.descriptions[key] for key in images.keys[rows]])


class OneClassStrategy:
    refits_quickly = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @torch.no_grad()
    def fit(self, inputs: TrainingInputs) -> FitResult:
        with exact_float32(inputs.device):
            return self._fit(with_near_copies_grouped(inputs, describe=None))

    def _fit(self, inputs: TrainingInputs) -> FitResult:
        options, whole = inputs.options, inputs.cross_fitted_split()
        fit = _bounded(whole.fit, options.false_alarm)
        held = (
            fit if inputs.validation is None else _bounded(inputs.validation, options.false_alarm)
        )
        network, views = self._network(inputs), TestViews.of(inputs.preprocess.shape[:2])
        bank = PatchBank.of(FeatureMemory(PatchCache(network, options.cache)), fit, views)
        scored = {images: bank.score(images) for images in dict.fromkeys([fit, held])}
        distances = scored[held].distances
        logits = distances.new_zeros(len(held), 1)
        evidence = Evidence(finite(worst_mean(distances), logits), logits)
        detector = Ensemble(preset(SCORE), [bank.detector], views)
        split = CrossFitSplit(fit, None if held is fit else held)
        calibration = Evidence(*(column[split.counted] for column in evidence)).calibration()
        rule = DecisionRule(detector, 1.0, calibration, options.false_alarm, None)
        tables = [
            table_of(images, images.labels, found.vectors(), FITTED if images is fit else HELD_OUT)
            for images, found in scored.items()
        ]
        own = Evidence(worst_mean(scored[fit].distances), logits.new_zeros(len(fit), 1))
        return OneClassResult(
            inputs,
            Extractor([network]),
            split,
            FittedDetector(SCORE, views, rule, evidence, None),
            {**self.plan.as_record(), "backbones": [self.plan.backbone]},
            HeatMaps.scaled(bank.detector, distances, options.false_alarm),
            judged(TrainingFeatures.joined(tables), np.arange(len(fit)), rule.decide(own)),
            {
                key: description
                for images, found in scored.items()
                for key, description in zip(images.keys, found.descriptions, strict=True)
            },
        )

    def _network(self, inputs: TrainingInputs) -> Network:
        source, precision = self.plan.source, inputs.options.precision
        assert source is not None
        spec = NetworkSpec("", 1, inputs.preprocess.shape[:2], frozen=True)
        network = Network.from_timm(source, spec)
        if network.pooling:
            network = network.cut_after(blocks_for_patches(network))
        else:
            network = network.variant((), 1)
        if precision == "int8" or (precision != "float32" and source.suits_eight_bits):
            network.round_to_eight_bits()
        network.to(inputs.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.set_precision(precision)
        return network.eval().requires_grad_(False)


def most_images(false_alarm: float) -> int:
    return max(MOST_IMAGES, 5 * images_needed(false_alarm))


def _bounded(images: DecodedImages, false_alarm: float) -> DecodedImages:
    """Each image's hash decides, so that nearly the same ones are taken after more are added."""
    most = most_images(false_alarm)
    if len(images) <= most:
        return images
    say(f"A random {most:,} of the {len(images):,} images fill the bank and set the threshold.")
    return images.subset(np.sort(np.argsort(images.keys, kind="stable")[:most]))


def with_heat_maps(result: FitResult) -> FitResult:
    """For a model of any other kind: a patch bank on its first network, beside its score."""
    network, split, options = result.extractor.networks[0], result.split, result.inputs.options
    assert isinstance(network, Network)
    fit, held = (
        images.subset(spread_sample(images.labels, MOST_FOR_HEAT))
        for images in (split.fit, split.calibrate)
    )
    memory = FeatureMemory(PatchCache(network, options.cache and network.spec.frozen))
    with torch.no_grad(), exact_float32(result.inputs.device):
        bank = PatchBank.of(memory, fit, result.fitted.views)
        scored = bank.score(fit if result.is_approximate else held)
        heat = HeatMaps.scaled(bank.detector, scored.distances, options.false_alarm)
        if not result.keeps_features:
            return replace(result, heat=heat)
        vectors = (scored if result.is_approximate else bank.score(fit)).vectors()
    return replace(result, heat=heat, patches=table_of(fit, fit.labels, vectors))
