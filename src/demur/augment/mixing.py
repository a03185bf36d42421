"""Mixup, CutMix and ResizeMix. Each mixes an image with the one before it in the batch, with
its own draw, and mixes the soft labels by the share of pixels."""

import torch
from torch import Tensor

from demur.augment.batching import uniform
from demur.augment.crop_flip import box, random_box, warp


def mix_labels(labels: Tensor, partner_share: Tensor) -> Tensor:
    share = partner_share.float().mean(dim=(1, 2, 3))[:, None]
    return torch.lerp(labels, labels.roll(1, dims=0), share)


def mixup(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    share = uniform(images)
    return torch.lerp(images, images.roll(1, dims=0), share), mix_labels(labels, share)


def cutmix(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    mask = random_box(images, uniform(images).sqrt())
    return torch.where(mask, images.roll(1, dims=0), images), mix_labels(labels, mask)


def resizemix(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    height, width = images.shape[2:]
    scale = uniform(images, 0.1, 0.8)
    tall, wide = (scale * height).round().clamp(min=1), (scale * width).round().clamp(min=1)
    top = (uniform(images) * (height - tall + 1)).floor()
    left = (uniform(images) * (width - wide + 1)).floor()
    x, y = (width - 2 * left) / wide - 1, (height - 2 * top) / tall - 1
    shrunk = warp(images.roll(1, dims=0), (width / wide, 0, x, 0, height / tall, y), "border")
    mask = box(images, top, left, top + tall, left + wide)
    return torch.where(mask, shrunk, images), mix_labels(labels, mask)
