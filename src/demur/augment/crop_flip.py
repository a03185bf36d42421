"""Crops, flips and Cutout."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from demur.augment.batching import chance, uniform


def crop_padding(height: int, width: int) -> int:
    return max(1, min(height, width) // 8)


def padded_crop(images: Tensor, reflect: bool, flips: bool) -> Tensor:
    """Pad by an eighth of the side, crop at random and flip, in one gather."""
    count, channels, height, width = images.shape
    pad, device = crop_padding(height, width), images.device
    offsets = torch.randint(-pad, pad + 1, (2, count, 1), device=device)
    rows = torch.arange(height, device=device) + offsets[0]
    columns = torch.arange(width, device=device) + offsets[1]
    if flips:
        columns = torch.where(chance(images, 0.5).view(-1, 1), columns.flip(1), columns)
    inner_rows, inner_columns = _reflected(rows, height), _reflected(columns, width)
    starts = torch.arange(count, device=device).view(-1, 1, 1) * (height * width)
    index = starts + inner_rows[:, :, None] * width + inner_columns[:, None, :]
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, index.flatten())
    cropped = pixels.view(count, height, width, channels).permute(0, 3, 1, 2)
    if reflect:
        return cropped
    inside = (rows == inner_rows)[:, None, :, None] & (columns == inner_columns)[:, None, None, :]
    return cropped * inside


def _reflected(positions: Tensor, size: int) -> Tensor:
    return size - 1 - (size - 1 - positions.abs()).abs()


def flip(images: Tensor) -> Tensor:
    return torch.where(chance(images, 0.5), images.flip(3), images)


def resized_crop(images: Tensor, least_area: float) -> Tensor:
    """The Inception crop: a random share of the area, of aspect 3/4 to 4/3, at full size."""
    area = uniform(images, least_area, 1)
    aspect = uniform(images, math.log(3 / 4), math.log(4 / 3)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    x, y = uniform(images, -1, 1) * (1 - width), uniform(images, -1, 1) * (1 - height)
    return warp(images, (width, 0, x, 0, height, y), padding="border")


def warp(images: Tensor, matrix: tuple[Tensor | float, ...], padding: str = "zeros") -> Tensor:
    """Sample at (a x + b y + c, d x + e y + f), with x and y from -1 to 1 across the image."""
    a, b, c, d, e, f = matrix
    height, width = images.shape[2:]
    x = (torch.arange(width, device=images.device) * 2 + 1).view(1, 1, 1, -1) / width - 1
    y = (torch.arange(height, device=images.device) * 2 + 1).view(1, 1, -1, 1) / height - 1
    grid = torch.stack(torch.broadcast_tensors(a * x + c + b * y, d * x + f + e * y), dim=-1)
    return functional.grid_sample(images, grid[:, 0], padding_mode=padding, align_corners=False)


def box(images: Tensor, top: Tensor, left: Tensor, bottom: Tensor, right: Tensor) -> Tensor:
    rows = torch.arange(images.shape[2], device=images.device).view(1, 1, -1, 1)
    columns = torch.arange(images.shape[3], device=images.device).view(1, 1, 1, -1)
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))


def random_box(images: Tensor, share_of_side: Tensor | float) -> Tensor:
    """A mask centred on a random pixel; the border may clip it."""
    height, width = images.shape[2:]
    tall, wide = height * share_of_side // 1, width * share_of_side // 1
    top = uniform(images, 0, height).floor() - tall // 2
    left = uniform(images, 0, width).floor() - wide // 2
    return box(images, top, left, top + tall, left + wide)


def cutout(images: Tensor, share_of_side: float = 0.5) -> Tensor:
    return images.masked_fill(random_box(images, share_of_side), 0.5)
