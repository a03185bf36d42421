"""How much contrast each patch has. A backbone's unit vectors say little of that: to them, a faint
stain is as unusual as a deep pit."""

from collections.abc import Sequence

from PIL.Image import Resampling
from torch import Tensor

from demur.networks.resizing import resized

_ONE_LEVEL = 1 / 255


def patch_contrast(images: Tensor, grid: Sequence[int]) -> Tensor:
    """(N, rows, columns), from NCHW images of 0 to 1: the mean square of what a patch has beyond
    the image's shading. Each image's mean is 1, so its exposure does not count."""
    shading = resized(resized(images, grid, Resampling.BOX), images.shape[2:], Resampling.BILINEAR)
    squares = (images - shading).square().mean(dim=1, keepdim=True)
    contrast = resized(squares, grid, Resampling.BOX)[:, 0] + _ONE_LEVEL**2
    return contrast / contrast.mean(dim=(1, 2), keepdim=True)
