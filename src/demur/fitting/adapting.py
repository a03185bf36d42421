"""`--adapt`: a frozen transformer's last blocks learn the classes, with the consistency loss."""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from demur.augment.batching import to_float
from demur.augment.randaugment import randaugment
from demur.base.joining import joined
from demur.base.progress import progress
from demur.data.corruptions import worn
from demur.data.splits import spread_sample
from demur.data.store import DecodedImages
from demur.networks import packing
from demur.networks.last_blocks import LastBlocks
from demur.networks.network import Network
from demur.networks.timm_backbone import TimmBackbone
from demur.training import distributed
from demur.training.losses import stop_gradient_kl

# So gentle that the blocks hardly memorise the images, which still have to set the threshold.
_BLOCKS, _EPOCHS, _BATCH, _RATE = 2, 2, 16, 2e-5
_MOST_IMAGES = 600  # their tokens stay in memory


def adapted(network: Network, images: DecodedImages, bf16: bool, seed: int) -> Network:
    """A copy of a network whose head is fitted. The head stays fixed, and must be fitted anew."""
    last = LastBlocks(cast(TimmBackbone, network.backbone), _BLOCKS)

    def learned() -> dict[str, Tensor]:
        torch.manual_seed(seed)
        sample = images.subset(spread_sample(images.labels, _MOST_IMAGES, seed))
        _learn(last, network, sample, bf16)
        if network.spec.eight_bit:
            packing.dither(last.blocks)
            packing.round_weights(last.backbone)
        return {name: values.cpu() for name, values in last.blocks.state_dict().items()}

    last.blocks.load_state_dict(distributed.from_first(learned))
    return network.variant(network.spec.readout, network.spec.classes, last.backbone.model)


def _learn(last: LastBlocks, network: Network, images: DecodedImages, bf16: bool) -> None:
    device = network.mean.device
    clean, strong = (_started(last, network, images, is_strong) for is_strong in (False, True))
    labels = torch.from_numpy(images.labels).to(device)

    def logits(started: list[Tensor], rows: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, bf16):
            features = last(*(part[rows] for part in started))
        return network.head(features)

    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(images)).split(_BATCH)]
    optimiser = torch.optim.AdamW(last.blocks.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    with progress("Adapting the last blocks", len(batches)) as advance:
        for rows in batches:
            # The teacher takes no gradient from the second loss, so one view at a time will do.
            teacher = logits(clean, rows)
            cross_entropy(teacher, labels[rows]).backward()
            stop_gradient_kl(teacher, logits(strong, rows)).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            advance(1)


def _started(
    last: LastBlocks, network: Network, images: DecodedImages, is_strong: bool
) -> list[Tensor]:
    def start(pixels: np.ndarray) -> list[Tensor]:
        pixels = np.stack([worn(image) for image in pixels]) if is_strong else pixels
        batch = to_float(torch.from_numpy(pixels).to(network.mean.device))
        started = last.start(network.prepared(randaugment(batch) if is_strong else batch))
        advance(len(pixels))
        return started

    with progress(f"Tokens of {'strong views' if is_strong else 'images'}", len(images)) as advance:
        return joined(map(start, images.batches(_BATCH)), len(images))
