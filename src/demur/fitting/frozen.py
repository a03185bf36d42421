"""Frozen backbones: features extracted once, then a score that is learnt or named."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from demur.base.devices import exact_float32, use_bf16
from demur.base.errors import DemurError
from demur.base.options import TrainOptions
from demur.calibration import splits
from demur.calibration.splits import Split
from demur.features.cache import FeatureCache
from demur.fitting.detectors import fit_detectors, fit_network_heads
from demur.fitting.features import Extractor, FeatureMemory
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.patch_bank import blocks_for_patches
from demur.fitting.planning import backbones
from demur.fitting.planning.plan import Plan
from demur.fitting.score_learning import LearntScore, learn_score
from demur.fitting.strategy import FitResult
from demur.fitting.symmetry import find_asymmetries
from demur.networks.network import COLOURS, FEATURES, Network, NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.readouts import Readouts
from demur.scores.registry import make_detector
from demur.scores.spec import ReadoutSpec, ScoreSpec


class FrozenStrategy:
    refits_quickly = True

    def __init__(self, plan: Plan, inputs: TrainingInputs) -> None:
        """`inputs` give the size, the device and the options, which hold for every fit."""
        self.plan, self.options = plan, inputs.options
        flips = self.options.flips
        if flips is None:
            flips = not find_asymmetries(inputs.images).flips
        self.views = TestViews.of(inputs.preprocess.shape[:2], flips, count=self.options.views)
        caches = planned_caches(
            plan, self.options, inputs.preprocess.height, len(inputs.images), inputs.device
        )
        self.memories = {name: FeatureMemory(cache) for name, cache in caches.items()}

    @torch.no_grad()
    def fit(self, inputs: TrainingInputs) -> FitResult:
        with exact_float32(inputs.device):
            return self._learnt(inputs) if self.options.score is None else self._named(inputs)

    @torch.no_grad()
    def trial(self, inputs: TrainingInputs) -> LearntScore:
        """How well these backbones would do, without making a model."""
        with exact_float32(inputs.device):
            extractor = self._extractor(list(self.memories), inputs)
            return self._learn(with_near_copies_grouped(inputs, extractor.looks), extractor)

    def _learn(self, inputs: TrainingInputs, extractor: Extractor) -> LearntScore:
        readouts = [
            ReadoutSpec(source, index)
            for index, network in enumerate(extractor.networks)
            for source in (FEATURES, *network.spec.cell_names)
        ] + [ReadoutSpec(COLOURS)]
        return learn_score(
            extractor.remembered(inputs.images, Readouts(readouts).needs),
            extractor.labels(inputs.images.labels),
            splits.folds(inputs.images, self.options.folds, self.options.seed),
            readouts,
            may_drop_backbones=self.options.backbone is None,
        )

    def _learnt(self, inputs: TrainingInputs) -> FitResult:
        names = list(self.memories)
        extractor = self._extractor(names, inputs)
        inputs = self._grouped(inputs, extractor)
        learnt = self._learn(inputs, extractor)
        kept, spec = learnt.spec.on_its_own_networks()
        names = [names[index] for index in kept]
        extractor, split = self._extractor(names, inputs), inputs.cross_fitted_split()
        result = self._result(inputs, extractor, split, spec, names)
        return replace(result, description=result.description | learnt.forecast(result.out_of_fold))

    def _named(self, inputs: TrainingInputs) -> FitResult:
        names, score = list(self.memories), str(self.options.score)
        extractor = self._extractor(names, inputs)
        detector = make_detector(score, self.views, extractor.networks)
        if inputs.outliers is not None and not detector.can_cross_fit:
            raise DemurError(f"--outliers needs a score of the last features, not '{score}'.")
        inputs = self._grouped(inputs, extractor)
        split = inputs.cross_fitted_split() if detector.can_cross_fit else inputs.held_out_split()
        fit_network_heads(extractor, split.fit)
        return self._result(inputs, extractor, split, detector.spec, names)

    def _grouped(self, inputs: TrainingInputs, extractor: Extractor) -> TrainingInputs:
        inputs.cross_fitted_split()  # refuses too few images before any is extracted
        return with_near_copies_grouped(inputs, extractor.looks)

    def _result(
        self,
        inputs: TrainingInputs,
        extractor: Extractor,
        split: Split,
        spec: ScoreSpec,
        names: list[str],
    ) -> FitResult:
        fitted = fit_detectors(extractor, [spec], self.views, split, self.options, inputs.outliers)
        record = self.plan.as_record() | {"backbones": names}
        return FitResult(inputs, extractor, split, fitted[spec.name], record)

    def _extractor(self, names: Sequence[str], inputs: TrainingInputs) -> Extractor:
        memories = [self.memories[name] for name in names]
        networks = [memory.cache.network for memory in memories]
        headless = [
            network.variant(network.spec.readout, len(inputs.classes)) for network in networks
        ]
        return Extractor(headless, memories, memories[0].cache.bf16)


def planned_caches(
    plan: Plan, options: TrainOptions, side: int, images: int, device: torch.device
) -> dict[str, FeatureCache]:
    """The plan's backbones, ready to run on so many images of this side."""
    networks, largest = [], max(source.side for source in plan.sources.values())
    for source in plan.sources.values():
        own = side * source.side // largest
        network = Network.from_timm(source, NetworkSpec("", 2, (own, own), frozen=True))
        if options.heat_maps and network.pooling:
            network.spec = replace(network.spec, patch_blocks=blocks_for_patches(network))
        networks.append(network)
    networks, precision, caches = backbones.read_out(networks, 2, images), options.precision, {}
    for network, (name, source) in zip(networks, plan.sources.items(), strict=True):
        if precision == "int8" or (precision != "float32" and source.suits_eight_bits):
            network.round_to_eight_bits()
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.set_precision(precision)
        bf16 = precision == "bf16" and use_bf16("bf16", device)
        caches[name] = FeatureCache(network, options.cache, bf16)
    return caches
