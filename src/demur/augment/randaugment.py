"""Policies made of the graded operations: RandAugment, AugMix and SimCLR's colour jitter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from demur.augment import operations
from demur.augment.batching import Operation, chance, one_of, uniform
from demur.augment.operations import ENHANCEMENTS, MOVES, TONE_CURVES, Graded

_IN_PLACE = (operations.identity, *ENHANCEMENTS, *TONE_CURVES)
RANDAUGMENT = (*_IN_PLACE, *MOVES)


def _random_operation(images: Tensor, choices: Sequence[Graded], most: float) -> Tensor:
    def at_random_strength(operation: Graded) -> Operation:
        return lambda part: operation(part, uniform(part, -most, most))

    return one_of(images, [at_random_strength(operation) for operation in choices])[0]


def randaugment(images: Tensor, count: int = 2, warps: bool = True) -> Tensor:
    """Cubuk et al. 2019, with the operations and their strengths drawn for each image."""
    for _ in range(count):
        images = _random_operation(images, RANDAUGMENT if warps else _IN_PLACE, 1.0)
    return images


def augmix(images: Tensor, chains: int = 3, severity: float = 0.3, warps: bool = True) -> Tensor:
    """Hendrycks et al. 2020: a Dirichlet blend of chains of 1 to 3 operations, then of x."""
    choices = (*TONE_CURVES, *MOVES) if warps else TONE_CURVES
    weights = -torch.rand(chains, len(images), 1, 1, 1, device=images.device).clamp(1e-9).log()
    chained = _random_operation(images.repeat(chains, 1, 1, 1), choices, severity)
    depth = uniform(chained, 0, 3)
    for step in (1, 2):
        chained = torch.where(depth >= step, _random_operation(chained, choices, severity), chained)
    blend = (chained.view(chains, *images.shape) * (weights / weights.sum(0))).sum(0)
    return torch.lerp(images, blend, uniform(images))


def colour_jitter(images: Tensor) -> Tensor:
    """SimCLR's at strength 0.5, as CSI uses it: jitter four images in five, grey one in five."""
    jittered = images
    for operation in (operations.brightness, operations.contrast, operations.colour):
        jittered = operation(jittered, uniform(images, -0.4, 0.4) / 0.9)
    jittered = _turn_hue(jittered, uniform(images, -0.1, 0.1) * 2 * math.pi)
    images = torch.where(chance(images, 0.8), jittered, images)
    return torch.where(chance(images, 0.2), operations.grey(images), images)


def _turn_hue(images: Tensor, angle: Tensor) -> Tensor:
    """A rotation of each colour about the grey axis."""
    mean = images.mean(dim=1, keepdim=True)
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)
    return (mean + (images - mean) * angle.cos() + across * angle.sin()).clamp(0, 1)
