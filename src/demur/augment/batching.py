"""Small tools for per-image random choices with fixed shapes."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Operation = Callable[[Tensor], Tensor]


def to_float(pixels: Tensor) -> Tensor:
    """uint8 NHWC to NCHW from 0 to 1, which is then channels-last in memory."""
    return pixels.float().permute(0, 3, 1, 2) / 255  # TensorRT cannot transpose uint8


def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """One draw for each image, shaped to broadcast over it."""
    return torch.rand(len(like), 1, 1, 1, device=like.device) * (high - low) + low


def chance(like: Tensor, probability: float) -> Tensor:
    return uniform(like) < probability


def permutation(count: int, device: torch.device) -> Tensor:
    return torch.rand(count, device=device).argsort()


@functools.cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, because a copy from the host cannot be captured."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    if labels.ndim == 2:
        return labels.float()
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def one_of(images: Tensor, operations: Sequence[Operation]) -> tuple[Tensor, Tensor]:
    """Give each image one of the operations, all equally likely; also return which.

    The images are dealt at random into one equal slice for each operation, so each is processed
    about once, where computing every operation and selecting would process it once for each.
    """
    count, share = len(images), -(-len(images) // len(operations))
    seats = permutation(share * len(operations), images.device)
    slices = images[seats % count].split(share)
    results = torch.cat([apply(part) for apply, part in zip(operations, slices, strict=True)])
    seat_of_image = seats.argsort()[:count]
    return results[seat_of_image], seat_of_image // share
