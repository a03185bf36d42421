"""Running a model's networks over a set of decoded images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import View
from demur.base.progress import progress
from demur.data.store import Store
from demur.model.model import Model
from demur.networks.network import Classifier, Heads, Network
from demur.scores import runner
from demur.scores.outputs import Needs, Outputs, Pass
from demur.workflows.feature_cache import FeatureCache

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

    def all(self, store: Store, needs: Needs, title: str) -> Outputs:
        return Outputs.cat([outputs for outputs, _ in self.batches(store, needs, title)])

    def batches(self, store: Store, needs: Needs, title: str) -> Iterator[tuple[Outputs, slice]]:
        if self.cache is not None and needs.features_suffice:
            outputs = self._from_cache(self.cache, store, needs)
            for start in range(0, len(store), _CACHED_BATCH):
                rows = slice(start, start + _CACHED_BATCH)
                yield outputs.rows(rows), rows
            return
        size = runner.batch_size_for(self.networks, needs)
        with progress(title, len(store)) as advance:
            for index, pixels in enumerate(store.batches(size)):
                outputs = runner.run(self.networks, torch.from_numpy(pixels), needs, self.bf16)
                yield outputs, slice(index * size, (index + 1) * size)
                advance(len(pixels))

    def _from_cache(self, cache: FeatureCache, store: Store, needs: Needs) -> Outputs:
        head = self.networks[0].linear_head()
        assert head is not None
        stored, wanted = cache.network.spec.readout, self.networks[0].spec.readout
        passes: dict[Pass, Heads] = {}
        for _, view in runner.passes_for(needs):
            assert isinstance(view, View)
            features = cache.features(store, view)
            if stored != wanted:
                parts = features.chunk(len(stored), dim=1)
                names = wanted or ("class:-1",)
                features = normalize(torch.cat([parts[stored.index(n)] for n in names], dim=1))
            passes[0, view] = Heads(head(features), features, {})
        return Outputs(passes, (head,), needs)
