"""Running a model's networks over a set of decoded images, each image once."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import PLAIN, View
from demur.base.concat import joined
from demur.base.messages import say
from demur.base.progress import progress
from demur.base.text import duration
from demur.datasets.store import DecodedImages
from demur.features import runner
from demur.features.cache import FeatureCache, caches_for, outputs_from
from demur.features.outputs import Needs, Outputs
from demur.model.heat import HeatMaps
from demur.model.model import Model
from demur.model.rule import DecisionRule, Evidence
from demur.networks.network import Classifier, Network
from demur.runtime.verdicts import Verdicts
from demur.scores.ensemble import Ensemble
from demur.scores.registry import plain_needs
from demur.training import distributed
from demur.training.loop import SHORTEN

_CACHED_BATCH = 512
_WORTH_ANNOUNCING = 5  # seconds

Judgements = tuple[DecodedImages, Verdicts[np.ndarray]]


class FeatureMemory:
    """One frozen backbone's features for the length of a run, read from its cache or computed."""

    def __init__(self, cache: FeatureCache) -> None:
        self.cache = cache
        self.memory: dict[tuple[View, bool], dict[bytes, np.ndarray]] = {}

    def forget(self) -> None:
        self.memory.clear()

    def records(
        self, images: DecodedImages, view: View = PLAIN, is_corrupted: bool = False
    ) -> list[np.ndarray]:
        known = self.memory.setdefault((view, is_corrupted), {})
        rows = {key: row for row, key in enumerate(images.keys) if key not in known}
        if rows:
            known |= self.cache.read(list(rows), view, is_corrupted)
        missing = [row for key, row in rows.items() if key not in known]
        if len(missing) < len(rows):
            say(f"{len(rows) - len(missing):,} features are cached; {len(missing):,} are new.")
        # Machines' caches differ, so each process computes its share of what any of them lacks.
        if missing := sorted(set().union(*distributed.gathered(missing))):
            share = np.array(missing[distributed.rank() :: distributed.world_size()], int)
            for found in distributed.gathered(
                self._computed(images.subset(share), view, is_corrupted)
            ):
                known |= found
        return [known[key] for key in images.keys]

    def _computed(
        self, images: DecodedImages, view: View, is_corrupted: bool
    ) -> dict[bytes, np.ndarray]:
        found: dict[bytes, np.ndarray] = {}
        size = runner.batch_size_for([self.cache.network], Needs())
        what = "corrupted views" if is_corrupted else "images"
        with progress(f"Features of {what}", len(images), if_long=SHORTEN) as advance:
            for index, pixels in enumerate(images.batches(size)):
                start, keys = time.monotonic(), images.keys[index * size :][:size].tolist()
                found |= self.cache.compute(keys, pixels, view, is_corrupted)
                advance(len(pixels))
                seconds = (time.monotonic() - start) * len(images) / size
                if index == 1 and seconds > _WORTH_ANNOUNCING:  # the first batch warms up
                    say(f"The features of {len(images):,} {what} take about {duration(seconds)}.")
        return found


class Observed(NamedTuple):
    """From one pass over some images."""

    evidence: Evidence
    descriptions: Tensor  # (N, features)
    distances: Tensor | None  # (N, rows, columns), for a model with heat maps

    def rows(self, rows: np.ndarray) -> "Observed":
        distances = None if self.distances is None else self.distances[rows]
        return Observed(self.evidence.rows(rows), self.descriptions[rows], distances)


@dataclass(frozen=True)
class Extractor:
    networks: Sequence[Classifier]
    memories: Sequence[FeatureMemory] = ()  # one for each network, if they are frozen
    bf16: bool = False

    @classmethod
    def of(cls, model: Model) -> "Extractor":
        caches = caches_for(model.state.networks, model.bf16)
        networks = model.state.networks
        if model.state.detector.readouts is not None:  # other scores may give these heads
            networks = [
                cast(Network, one).variant(one.spec.readout, one.spec.classes) for one in networks
            ]
        return cls(networks, [FeatureMemory(cache) for cache in caches], model.bf16)

    def labels(self, labels: np.ndarray) -> Tensor:
        return torch.from_numpy(labels).to(self.networks[0].mean.device)

    def all(self, images: DecodedImages, needs: Needs, title: str) -> Outputs:
        if self.memories and needs.features_suffice:
            return self.remembered(images, needs)
        return Outputs.cat([outputs for outputs, _ in self.batches(images, needs, title)])

    def features(self, images: DecodedImages) -> Tensor:
        """The first network's, of length 1."""
        return self.all(images, Needs(), "Extracting features").unit_features

    def looks(self, images: DecodedImages) -> list[Tensor]:
        """`features`, and all else that the networks read of a whole image, each of length 1."""
        each = [Needs(network=index, cells=True) for index in range(len(self.networks))]
        found = self.all(images, Needs.union(each), "Extracting features").passes.values()
        vectors = [vector for one in found for vector in (one.features, *one.extra.values())]
        return [
            normalize(one if one.ndim == 2 else one.mean(dim=(1, 2), dtype=torch.float32))
            for one in vectors
        ]

    @torch.no_grad()
    def descriptions(self, detector: Ensemble, images: DecodedImages) -> Tensor:
        plain = plain_needs(self.networks)
        needs = Needs.union([plain, detector.needs]) if detector.needs.patches else plain
        batches = self.batches(images, needs, "Extracting features")
        each = ([detector.description(outputs.select(plain))] for outputs, _ in batches)
        return joined(each, len(images))[0]

    @torch.no_grad()
    def observed(
        self, detector: Ensemble, images: DecodedImages, heat: HeatMaps | None
    ) -> Observed:
        plain, for_heat = plain_needs(self.networks), [heat.patches.needs] if heat else []
        needs = Needs.union([detector.needs, plain, *for_heat])

        def columns(outputs: Outputs, _: slice) -> list[Tensor]:
            found = [*Evidence.of(detector, outputs), detector.description(outputs.select(plain))]
            return [*found, heat.patches.distances(outputs)] if heat else found

        batches = self.batches(images, needs, f"Scoring {images.dataset.name}")
        scores, logits, descriptions, *distances = joined(starmap(columns, batches), len(images))
        return Observed(Evidence(scores, logits), descriptions, distances[0] if heat else None)

    def remembered(
        self, images: DecodedImages, needs: Needs, is_corrupted: bool = False
    ) -> Outputs:
        """Of frozen networks."""
        return outputs_from(
            lambda index, view: self.memories[index].records(images, view, is_corrupted),
            self.networks,
            needs,
        )

    @torch.no_grad()
    def evidence(
        self, detectors: Mapping[str, Ensemble], images: DecodedImages
    ) -> dict[str, Evidence]:
        """From one pass for all the detectors. Those that look inside turn 8 bits off, which would
        move the others' scores, so they get a pass of their own."""
        outside = {name: one for name, one in detectors.items() if not one.needs.looks_inside}
        if 0 < len(outside) < len(detectors) and any(n.runs_in_eight_bits for n in self.networks):
            inside = {name: one for name, one in detectors.items() if name not in outside}
            found_by = self.evidence(outside, images) | self.evidence(inside, images)
            return {name: found_by[name] for name in detectors}
        needs = Needs.union([detector.needs for detector in detectors.values()])

        def columns(outputs: Outputs, _: slice) -> list[Tensor]:
            return [column for one in detectors.values() for column in Evidence.of(one, outputs)]

        batches = self.batches(images, needs, f"Scoring {images.dataset.name}")
        found = joined(starmap(columns, batches), len(images))
        return dict(zip(detectors, map(Evidence, found[::2], found[1::2]), strict=True))

    def verdicts(self, rule: DecisionRule, images: DecodedImages) -> Verdicts[np.ndarray]:
        return rule.decide(self.evidence({"": rule.detector}, images)[""])

    def batches(
        self, images: DecodedImages, needs: Needs, title: str
    ) -> Iterator[tuple[Outputs, slice]]:
        if self.memories and needs.features_suffice:
            for index, view in runner.passes_for(needs):  # all at once, under one progress bar
                self.memories[index].records(images, cast(View, view))
            for start in range(0, len(images), _CACHED_BATCH):
                rows = slice(start, start + _CACHED_BATCH)
                yield self.remembered(images.subset(np.arange(len(images))[rows]), needs), rows
            return
        size = runner.batch_size_for(self.networks, needs)
        with progress(title, len(images)) as advance:
            for index, pixels in enumerate(images.batches(size)):
                outputs = runner.run(self.networks, torch.from_numpy(pixels), needs, self.bf16)
                yield outputs, slice(index * size, (index + 1) * size)
                advance(len(pixels))
