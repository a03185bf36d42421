"""Frozen backbones: features extracted once, then a head for each and one score."""

from dataclasses import replace

import torch

from demur.base.devices import exact_float32, use_bf16
from demur.base.errors import DemurError
from demur.base.messages import say
from demur.features.cache import FeatureCache
from demur.fitting import backbones, search
from demur.fitting.cross_fit import fit_heads
from demur.fitting.detectors import fit_detectors, makers_of
from demur.fitting.features import Extractor, FeatureMemory
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.patch_bank import blocks_for_patches
from demur.fitting.plan import Plan
from demur.fitting.search import Candidate, Member
from demur.fitting.strategy import FitResult
from demur.networks.backbones.pretrained import TimmSource
from demur.networks.network import Network, NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector, plain_needs

CANDIDATE_SCORES = (backbones.WIDE_SCORE, backbones.NARROW_SCORE, "axis-distance-logit-knn")


class FrozenStrategy:
    refits_quickly = True

    def __init__(self, plan: Plan, inputs: TrainingInputs) -> None:
        """`inputs` give the size, the device and the options, which hold for every fit."""
        self.plan, self.options = plan, inputs.options
        self.views = TestViews.of(
            inputs.preprocess.shape[:2], self.options.flips is not False, count=self.options.views
        )
        self.searches = self.options.recipe == "best"
        largest = max(source.side for source in plan.sources.values())
        self.memories = {
            name: self._memory(source, inputs.preprocess.height * source.side // largest, inputs)
            for name, source in plan.sources.items()
        }

    @property
    def usual(self) -> Candidate:
        """Every backbone that the user named, or else the first of ours."""
        networks = {name: memory.cache.network for name, memory in self.memories.items()}
        members = [Member(name, backbones.usual_readout(one)) for name, one in networks.items()]
        score = self.options.score or backbones.usual_score(networks[members[0].backbone])
        return Candidate(tuple(members[:1] if self.searches else members), score)

    def fit(self, inputs: TrainingInputs) -> FitResult:
        with exact_float32(inputs.device):
            return self._fit(inputs)

    def _fit(self, inputs: TrainingInputs) -> FitResult:
        usual = self.usual
        extractor = self._extractor(usual.members, inputs)
        detector = make_detector(usual.score, self.views, extractor.networks)
        if inputs.outliers is not None and not detector.can_cross_fit:
            raise DemurError(f"--outliers needs a score of the last features, not '{usual.score}'.")
        inputs.cross_fitted_split()  # refuses too few images before any is extracted
        inputs = with_near_copies_grouped(inputs, extractor.features)
        if not self.searches:
            return self.fit_as(inputs, usual)
        results = self.try_candidates(inputs) if detector.can_cross_fit else {}
        if not results:
            say("Choosing needs three classes and a score of the last features; using the default.")
            return self.fit_as(inputs, usual)
        chosen = search.pick(results, usual)
        names = " and ".join(f"{name} ({', '.join(readout)})" for name, readout in chosen.members)
        say(
            f"Chose {chosen.score} on {names}: AUROC {results[chosen]:.1%} with classes left out, "
            f"against {results[usual]:.1%} for the default."
        )
        tried = [
            {"readouts": dict(one.members), "score": one.score, "auroc": result}
            for one, result in results.items()
        ]
        return self.fit_as(inputs, chosen, candidates=tried)

    def fit_as(self, inputs: TrainingInputs, chosen: Candidate, **details: object) -> FitResult:
        extractor = self._extractor(chosen.members, inputs)
        can_cross_fit = make_detector(chosen.score, self.views).can_cross_fit
        split = inputs.cross_fitted_split() if can_cross_fit else inputs.held_out_split()
        outputs = extractor.remembered(split.fit, plain_needs(extractor.networks))
        labels = extractor.labels(split.fit.labels)
        heads = fit_heads(outputs, labels, len(inputs.classes))
        for network, head in zip(extractor.networks, heads, strict=True):
            network.head = head
        fitted = fit_detectors(
            extractor, [chosen.score], self.views, split, self.options, inputs.outliers
        )
        names = [member.backbone for member in chosen.members]
        description = {**self.plan.as_record(), "backbones": names, **details}
        return FitResult(inputs, extractor, split, fitted[chosen.score], description)

    def try_candidates(self, inputs: TrainingInputs) -> dict[Candidate, float]:
        if len(inputs.classes) < 3:
            return {}
        members = [
            Member(name, readout)
            for name, memory in self.memories.items()
            for readout in backbones.readouts(memory.cache.network)
        ]
        scores = [self.options.score] if self.options.score else CANDIDATE_SCORES
        return search.try_candidates(
            inputs,
            members,
            makers_of(scores, self.views),
            lambda member: self._extractor((member,), inputs),
        )

    def _memory(self, source: TimmSource, side: int, inputs: TrainingInputs) -> FeatureMemory:
        precision = self.options.precision
        network = Network.from_timm(source, NetworkSpec("", 2, (side, side), frozen=True))
        if self.options.heat_maps and network.pooling:
            network.spec = replace(network.spec, patch_blocks=blocks_for_patches(network))
        widest, usual = backbones.readouts(network)[0], backbones.usual_readout(network)
        network = network.variant(widest if self.searches else usual, 2)
        if precision == "int8" or (precision != "float32" and source.suits_eight_bits):
            network.round_to_eight_bits()
        network.to(inputs.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        network.set_precision(precision)
        bf16 = precision == "bf16" and use_bf16("bf16", inputs.device)
        return FeatureMemory(FeatureCache(network, self.options.cache, bf16))

    def _extractor(self, members: tuple[Member, ...], inputs: TrainingInputs) -> Extractor:
        memories = [self.memories[member.backbone] for member in members]
        networks = [
            memory.cache.network.variant(member.readout, len(inputs.classes))
            for memory, member in zip(memories, members, strict=True)
        ]
        return Extractor(networks, memories, memories[0].cache.bf16)
