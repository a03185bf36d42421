"""The consistency paper's "distribution augmentations", which change what an image is."""

from torch import Tensor
from torch.nn import functional

from demur.augment.batching import Operation

ROTATIONS = ("rot90", "rot180", "rot270")


def _same_shape(turned: Tensor) -> Tensor:
    """A turned oblong is stretched back, so that all views share one batch."""
    height, width = turned.shape[2:]
    if height == width:
        return turned
    return functional.interpolate(turned, (width, height), mode="bilinear")


TRANSFORMS: dict[str, Operation] = {
    "identity": lambda images: images,
    "rot90": lambda images: _same_shape(images.flip(3).transpose(2, 3)),
    "rot180": lambda images: images.flip(2, 3),
    "rot270": lambda images: _same_shape(images.flip(2).transpose(2, 3)),
    "upside-down": lambda images: images.flip(2),
    "invert": lambda images: 1 - images,
    "swap-channels": lambda images: images.flip(1),
}
