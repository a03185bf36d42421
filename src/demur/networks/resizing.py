"""Pillow's resizing as two products of matrices, which every runtime computes alike."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor


def resized(images: Tensor, size: Sequence[int], how: Resampling = Resampling.BICUBIC) -> Tensor:
    """Of NCHW images, antialiased."""
    down, across = (
        torch.from_numpy(_resampling(int(old), int(new), how)).to(images.device)
        for old, new in zip(images.shape[2:], size, strict=True)
    )
    return down @ images @ across.T


@cache
def _resampling(old: int, new: int, how: Resampling) -> np.ndarray:
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.array(identity.resize((old, new), how))
