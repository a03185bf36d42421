"""An image's colours, which pretrained backbones were taught to ignore."""

import torch
from torch import Tensor

SIDE = 24  # pixels that the image is first reduced to
_LEVELS = 6  # of each of red, green and blue
BINS = _LEVELS**3
_DARKEST = 0.02
_LEAST_SHARE = 1e-5  # the root of a share near 0 would magnify rounding


def colour_histogram(images: Tensor) -> Tensor:
    """(N, BINS), from NCHW images of 0 to 1 that are each brought to one mean brightness.

    A pixel is shared between its nearest bins. The roots of the shares make the Euclidean
    distance between two histograms the Hellinger distance.
    """
    pixels = images.float().flatten(2)
    pixels = (pixels / (2 * pixels.mean(dim=(1, 2), keepdim=True).clamp(min=_DARKEST))).clamp(0, 1)
    levels = torch.arange(_LEVELS, device=pixels.device)[:, None]
    red, green, blue = (1 - (pixels[:, :, None] * (_LEVELS - 1) - levels).abs()).relu().unbind(1)
    counts = (red[:, :, None] * green[:, None]).flatten(1, 2) @ blue.transpose(1, 2)
    return (counts.flatten(1) / pixels.shape[2] + _LEAST_SHARE).sqrt()
