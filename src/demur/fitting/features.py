"""Running a model's networks over a set of decoded images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import View
from demur.base.progress import progress
from demur.data.store import DecodedImages
from demur.fitting.feature_cache import FeatureCache
from demur.model.model import Model
from demur.model.rule import DecisionRule, Evidence
from demur.networks.network import Classifier, Network, NetworkOutput
from demur.runtime.verdicts import Verdicts
from demur.scores import runner
from demur.scores.detector import Detector
from demur.scores.outputs import Needs, Outputs, Pass

_CACHED_BATCH = 2048


@dataclass(frozen=True)
class Extractor:
    networks: Sequence[Classifier]
    cache: FeatureCache | None = None
    bf16: bool = False

    @classmethod
    def of(cls, model: Model) -> "Extractor":
        first, cache = model.parts.networks[0], None
        if isinstance(first, Network) and first.spec.frozen:
            cache = FeatureCache(first, on_disk=True, bf16=model.bf16)
        return cls(model.parts.networks, cache, model.bf16)

    def labels(self, labels: np.ndarray) -> Tensor:
        return torch.from_numpy(labels).to(self.networks[0].mean.device)

    def all(self, images: DecodedImages, needs: Needs, title: str) -> Outputs:
        return Outputs.cat([outputs for outputs, _ in self.batches(images, needs, title)])

    @torch.no_grad()
    def evidence(
        self, detectors: Mapping[str, Detector], images: DecodedImages
    ) -> dict[str, Evidence]:
        """From one pass for all the detectors."""
        needs = Needs.union([detector.needs for detector in detectors.values()])
        found: dict[str, list[Evidence]] = {name: [] for name in detectors}
        for outputs, _ in self.batches(images, needs, f"Scoring {images.dataset.name}"):
            for name, detector in detectors.items():
                found[name].append(Evidence.of(detector, outputs))
        return {name: Evidence(*map(torch.cat, zip(*found[name], strict=True))) for name in found}

    def verdicts(self, rule: DecisionRule, images: DecodedImages) -> Verdicts[np.ndarray]:
        return rule.decide(self.evidence({"": rule.detector}, images)[""])

    def batches(
        self, images: DecodedImages, needs: Needs, title: str
    ) -> Iterator[tuple[Outputs, slice]]:
        if self.cache is not None and needs.features_suffice:
            outputs = self._from_cache(self.cache, images, needs)
            for start in range(0, len(images), _CACHED_BATCH):
                rows = slice(start, start + _CACHED_BATCH)
                yield outputs.rows(rows), rows
            return
        size = runner.batch_size_for(self.networks, needs)
        with progress(title, len(images)) as advance:
            for index, pixels in enumerate(images.batches(size)):
                outputs = runner.run(self.networks, torch.from_numpy(pixels), needs, self.bf16)
                yield outputs, slice(index * size, (index + 1) * size)
                advance(len(pixels))

    def _from_cache(self, cache: FeatureCache, images: DecodedImages, needs: Needs) -> Outputs:
        head = self.networks[0].linear_head()
        assert head is not None
        stored, wanted = cache.network.spec.readout, self.networks[0].spec.readout
        passes: dict[Pass, NetworkOutput] = {}
        for _, view in runner.passes_for(needs):
            assert isinstance(view, View)
            features = cache.features(images, view)
            if stored != wanted:
                parts = features.chunk(len(stored), dim=1)
                names = wanted or ("class:-1",)
                features = normalize(torch.cat([parts[stored.index(n)] for n in names], dim=1))
            passes[0, view] = NetworkOutput(head(features), features, {})
        return Outputs(passes, (head,), needs)
