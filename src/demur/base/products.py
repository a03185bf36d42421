"""Products of many vectors with many others."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from demur.base.devices import exact_float32


def dot_products(vectors: Tensor, others: Tensor) -> Tensor:
    """`vectors @ others.T`. As a convolution, PyTorch computes it twice as fast on AMD's EPYC."""
    if torch.compiler.is_exporting():  # --int8 would round a convolution's weights
        return vectors @ others.T
    column = vectors.reshape(1, -1, 1, others.shape[1]).permute(0, 3, 1, 2)
    with exact_float32(others.device):
        found = conv2d(column, others[:, :, None, None])
    return found.permute(0, 2, 3, 1).reshape(*vectors.shape[:-1], len(others))
