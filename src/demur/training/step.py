"""One training step: make the views, run them in one pass, add the losses, update."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from demur.augment.puzzle_shuffle import Similarity
from demur.networks.network import Network, NetworkOutput
from demur.training import distributed
from demur.training.losses import TERMS
from demur.training.optimisers import Optimisers
from demur.training.stage import Stage
from demur.training.views import TrainingBatch, ViewMaker


class Step:
    """Calling it never waits for the device (Puzzle Mix aside), and returns each loss term."""

    def __init__(
        self,
        network: Network,
        stage: Stage,
        bf16: bool = False,
        compiled: bool = False,
        similarity: Similarity | None = None,
        capture: bool = True,
    ) -> None:
        self.stage, self.bf16, self.device = stage, bf16, network.mean.device
        self.size, self.backbone, self.capture = network.spec.size, network.spec.backbone, capture
        _choose_what_trains(network, stage)
        self.optimisers = Optimisers(network, stage.optimiser, bf16)
        self.make_views = maker = ViewMaker(stage.augmentation, network, similarity)
        count = len(stage.augmentation.transforms) + 1
        self.reads = {
            name: [self.make_views.resolve(key) for key in TERMS[name].views(count)]
            for name in stage.losses
        }
        self.keys = list(dict.fromkeys(key for keys in self.reads.values() for key in keys))
        self.forward: Callable[..., NetworkOutput] = network
        if distributed.is_active():
            ids = [self.device] if self.device.type == "cuda" else None
            self.forward = DistributedDataParallel(network, device_ids=ids)
        if compiled:
            self.forward = torch.compile(self.forward, dynamic=False)
            maker.strengthen = torch.compile(maker.strengthen, dynamic=False)

    @property
    def obstacle_to_capture(self) -> str | None:
        if not self.capture:
            return "--no-capture was given"
        if "dinov3" in self.backbone:
            return "DINOv3 copies its positions from the host in each pass"
        if self.stage.augmentation.augment == "puzzle-mix":
            return "Puzzle Mix solves its masks on the host"
        return "several processes share it" if distributed.is_active() else None

    def __call__(self, batch: TrainingBatch) -> Tensor:
        self.optimisers.zero_grad()
        losses = self.backward(batch)
        self.optimisers.step()
        return losses

    def backward(self, batch: TrainingBatch) -> Tensor:
        images, targets = self.make_views(batch, self.keys)
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            heads = self.forward(images)
        sizes = (self.make_views.count(key.kind, len(batch.labels)) for key in self.keys)
        spans = pairwise(accumulate(sizes, initial=0))
        outputs = {
            key: heads.map(itemgetter(slice(*span)))
            for key, span in zip(self.keys, spans, strict=True)
        }
        losses = [
            weight * TERMS[name].compute([outputs[key] for key in self.reads[name]], targets)
            for name, weight in self.stage.losses.items()
        ]
        stacked = torch.stack(losses)
        stacked.sum().backward()
        return stacked.detach()


def _choose_what_trains(network: Network, stage: Stage) -> None:
    trained = {TERMS[name].head for name in stage.losses}
    heads: dict[str, nn.Module] = {"class": network.head, **dict(network.extra_heads.items())}
    network.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    network.backbone.requires_grad_(stage.trains_backbone).train(stage.trains_backbone)
    for name, head in heads.items():
        head.requires_grad_(name in trained)
