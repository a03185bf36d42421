"""RandAugment's 14 operations. Each takes images and a signed strength from -1 to 1 for each.

Full strength is torchvision's largest magnitude.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from demur.augment.crop_flip import warp

_MOST_SHEAR = 0.3
_MOST_SHIFT = 150 / 331
_MOST_ANGLE = math.radians(30)


def grey(images: Tensor) -> Tensor:
    return 0.2989 * images[:, 0:1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:3]


def _blend(base: Tensor | float, images: Tensor, strength: Tensor) -> Tensor:
    return (images + (images - base) * (0.9 * strength)).clamp_(0, 1)


def _levels(images: Tensor) -> Tensor:
    return (images * 255).round_().clamp_(0, 255)


def identity(images: Tensor, strength: Tensor) -> Tensor:
    return images


def brightness(images: Tensor, strength: Tensor) -> Tensor:
    return _blend(0.0, images, strength)


def colour(images: Tensor, strength: Tensor) -> Tensor:
    return _blend(grey(images), images, strength)


def contrast(images: Tensor, strength: Tensor) -> Tensor:
    return _blend(grey(images).mean(dim=(1, 2, 3), keepdim=True), images, strength)


def sharpness(images: Tensor, strength: Tensor) -> Tensor:
    rows = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    around = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    smooth = images.clone()
    smooth[:, :, 1:-1, 1:-1] = (around + 4 * images[:, :, 1:-1, 1:-1]) / 13
    return _blend(smooth, images, strength)


def posterize(images: Tensor, strength: Tensor) -> Tensor:
    step = (4 * strength.abs()).round().exp2()
    return (_levels(images) / step).floor_() * (step / 255)


def solarize(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images >= 1 - strength.abs(), 1 - images, images)


def autocontrast(images: Tensor, strength: Tensor) -> Tensor:
    planes = images.contiguous()
    low = planes.amin(dim=(2, 3), keepdim=True)
    span = planes.amax(dim=(2, 3), keepdim=True) - low
    return torch.where(span > 0, (planes - low) / span.clamp(min=1e-6), planes)


def equalize(images: Tensor, strength: Tensor) -> Tensor:
    levels = _levels(images).long().reshape(len(images) * images.shape[1], -1)
    counts = levels.new_zeros(len(levels), 256).scatter_add_(1, levels, torch.ones_like(levels))
    step = (levels.shape[1] - counts.gather(1, levels.amax(dim=1, keepdim=True))) // 255
    table = ((counts.cumsum(1) - counts + step // 2) / step.clamp(min=1)).floor_().clamp_(max=255)
    return (torch.where(step > 0, table.gather(1, levels), levels) / 255).view(images.shape)


def rotate(images: Tensor, strength: Tensor) -> Tensor:
    cos, sin = (strength * _MOST_ANGLE).cos(), (strength * _MOST_ANGLE).sin()
    aspect = images.shape[2] / images.shape[3]
    return _move(images, (cos, -sin * aspect, 0, sin / aspect, cos, 0))


def shear_x(images: Tensor, strength: Tensor) -> Tensor:
    return _move(
        images, (1, strength * _MOST_SHEAR * images.shape[2] / images.shape[3], 0, 0, 1, 0)
    )


def shear_y(images: Tensor, strength: Tensor) -> Tensor:
    return _move(
        images, (1, 0, 0, strength * _MOST_SHEAR * images.shape[3] / images.shape[2], 1, 0)
    )


def translate_x(images: Tensor, strength: Tensor) -> Tensor:
    return _move(images, (1, 0, _whole_pixels(strength, images.shape[3]), 0, 1, 0))


def translate_y(images: Tensor, strength: Tensor) -> Tensor:
    return _move(images, (1, 0, 0, 0, 1, _whole_pixels(strength, images.shape[2])))


def _whole_pixels(strength: Tensor, side: int) -> Tensor:
    return (strength * _MOST_SHIFT * side).trunc() * (-2 / side)


def _move(images: Tensor, matrix: tuple[Tensor | float, ...]) -> Tensor:
    """What comes into view is mid-grey."""
    return warp(images - 0.5, matrix) + 0.5


Graded = Callable[[Tensor, Tensor], Tensor]
ENHANCEMENTS: tuple[Graded, ...] = (brightness, colour, contrast, sharpness)
TONE_CURVES: tuple[Graded, ...] = (posterize, solarize, autocontrast, equalize)
MOVES: tuple[Graded, ...] = (rotate, shear_x, shear_y, translate_x, translate_y)
