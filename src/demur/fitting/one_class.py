"""Good images alone: a frozen backbone, and a bank of their patches."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from demur.base.devices import exact_float32
from demur.base.messages import say
from demur.base.text import duration
from demur.calibration.conformal import finite, images_needed
from demur.calibration.splits import spread_sample
from demur.datasets.store import DecodedImages
from demur.fitting.detectors import FittedDetector
from demur.fitting.features import Extractor, FeatureMemory
from demur.fitting.inputs import TrainingInputs
from demur.fitting.kept_features import judged, table_of
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.parts import by_part, parts_of
from demur.fitting.patch_bank import PatchBank, PatchCache, blocks_for_patches, detector_to_time
from demur.fitting.planning.budget import seconds_per_call
from demur.fitting.planning.plan import Plan
from demur.fitting.strategy import FitResult
from demur.fitting.strays import without_strays
from demur.fitting.threshold import calibration_on
from demur.model.heat import HeatMaps
from demur.model.rule import DecisionRule, Evidence
from demur.model.training_features import FITTED, HELD_OUT, TrainingFeatures
from demur.networks.network import Network, NetworkSpec
from demur.networks.tiles import Tiles
from demur.runtime.verdicts import Verdicts
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.patches import PatchDistance
from demur.scores.registry import preset
from demur.scores.spec import ScoreSpec

SCORE = "patch-distance"
MOST_IMAGES, _MOST_PIXELS = 1000, 300e6  # their patches are held in memory
MOST_FOR_HEAT = 400
# As multiples of the backbone's usual side and area.
_TILE_SIDE, _LONGEST_WHOLE, _MOST_WHOLE = 2, 8, 6
_ATTENTION = 0.7  # docs/results.md says how it was chosen


@dataclass(frozen=True, eq=False, kw_only=True)
class OneClassResult(FitResult):
    bank: PatchBank
    descriptions: dict[bytes, Tensor]  # by each image's key

    def describe(self, images: DecodedImages, rows: np.ndarray) -> Tensor:
        return torch.stack([self.descriptions[key] for key in images.keys[rows]])

    @torch.no_grad()
    def judge_like_held_out(
        self, images: DecodedImages, rows: np.ndarray | None = None
    ) -> Verdicts[np.ndarray]:
        if rows is None:
            return self.judge(images)
        with exact_float32(self.inputs.device):
            scored = self.bank.score_versions(images, self.split.calibrate, rows)
        return self.fitted.rule.decide(evidence_of(self.bank.detector, scored.distances))


class OneClassStrategy:
    refits_quickly = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @torch.no_grad()
    def fit(self, inputs: TrainingInputs) -> FitResult:
        with exact_float32(inputs.device):
            # From a fixed camera, different parts have like thumbnails. Patches tell them apart.
            return self._fit(with_near_copies_grouped(inputs, describe=None, only_sure=True))

    def _fit(self, inputs: TrainingInputs) -> FitResult:
        options, whole = inputs.options, inputs.cross_fitted_split()
        size = inputs.preprocess.shape[:2]
        network = patch_network(self.plan, size, options.precision, inputs.device)
        views, most = TestViews.of(size), most_images(options.false_alarm, size)
        sets = [_bounded(images, most) for images in (whole.fit, *whole.held_out)]
        memory = FeatureMemory(PatchCache(network, options.cache))
        _announce_tiles(memory, sum(map(len, sets)))
        bank, scored, strays = without_strays(memory, sets, views, options.near_copies)
        kept, patches = list(scored), bank.detector
        fit, held = kept[0], kept[-1]
        distances = scored[held].distances
        evidence = evidence_of(patches, distances)
        (term,) = preset(SCORE).terms
        spec = ScoreSpec(SCORE, (replace(term, parameters=patches.settings),))
        left = replace(inputs, images=fit, validation=None if held is fit else held)
        split = left.cross_fitted_split()
        tables = [
            table_of(images, images.labels, found.vectors(), FITTED if images is fit else HELD_OUT)
            for images, found in scored.items()
        ]
        parts = parts_of(tables[-1])
        grouped = by_part(tables[-1], parts, held.dataset.classes, options.false_alarm)
        calibration = calibration_on(evidence, grouped, options.false_alarm)
        detector = Ensemble(spec, [patches], views)
        rule = DecisionRule(detector, 1.0, calibration, options.false_alarm, None)
        own = rule.decide(evidence_of(patches, scored[fit].distances))
        return OneClassResult(
            inputs,
            Extractor([network]),
            split,
            FittedDetector(SCORE, views, rule, evidence, None),
            {**self.plan.as_record(), "backbones": [self.plan.backbone], "strays": len(strays)},
            HeatMaps.scaled(patches, distances, parts, options.false_alarm),
            judged(TrainingFeatures.joined(tables), np.arange(len(fit)), own),
            strays,
            bank=bank,
            descriptions={
                key: description
                for images, found in scored.items()
                for key, description in zip(images.keys, found.descriptions, strict=True)
            },
        )


def patch_network(
    plan: Plan, size: tuple[int, int], precision: str, device: torch.device
) -> Network:
    source, tiles = plan.source, None
    assert source is not None
    if max(size) > _LONGEST_WHOLE * source.side or math.prod(size) > _MOST_WHOLE * source.side**2:
        tiles = Tiles.covering(size, _TILE_SIDE * source.side, source.patch_side)
    network = Network.from_timm(source, NetworkSpec("", 1, size, frozen=True, tiles=tiles))
    if network.pooling:
        network = network.cut_after(blocks_for_patches(network), _ATTENTION)
    else:
        network = network.variant((), 1)
    if precision == "int8" or (precision != "float32" and source.suits_eight_bits):
        network.round_to_eight_bits()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.set_precision(precision)
    return network.eval().requires_grad_(False)


def evidence_of(detector: PatchDistance, distances: Tensor) -> Evidence:
    logits = distances.new_zeros(len(distances), 1)
    return Evidence(finite(detector.worst_mean(distances), logits), logits)


def most_images(false_alarm: float, size: tuple[int, int]) -> int:
    return max(
        min(MOST_IMAGES, int(_MOST_PIXELS / math.prod(size))), 5 * images_needed(false_alarm)
    )


def _announce_tiles(memory: FeatureMemory, images: int) -> None:
    network = memory.cache.network
    if (tiles := network.spec.tiles) is None:
        return
    tile = torch.zeros(1, 3, *tiles.size, device=network.mean.device)
    detector = detector_to_time(memory, images)

    def judge_tile() -> Tensor:
        patches = network.backbone.read(tile, patches=True)[1]["patches"]
        return detector.distances_of(patches, patches.new_ones(()))

    seconds = seconds_per_call(judge_tile, tile.device) * (len(tiles) + 1)
    say(
        f"To find small defects, each image is judged in {len(tiles)} tiles. That takes about "
        f"{seconds:.1f} s an image, and {duration(seconds * images)} to train. --region or --size "
        "makes it quicker."
    )


def _bounded(images: DecodedImages, most: int) -> DecodedImages:
    """Each image's hash decides, so that nearly the same ones are taken after more are added."""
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
        bank = PatchBank.of(memory, fit, result.fitted.views, options.near_copies)
        known = fit if result.is_approximate else held
        scored = bank.score(known)
        table = table_of(known, known.labels, scored.vectors())
        parts = parts_of(table)
        heat = HeatMaps.scaled(bank.detector, scored.distances, parts, options.false_alarm)
        if not result.keeps_features:
            return replace(result, heat=heat)
        if known is not fit:
            table = table_of(fit, fit.labels, bank.score(fit).vectors())
    return replace(result, heat=heat, patches=table)
