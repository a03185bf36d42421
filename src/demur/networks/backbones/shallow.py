"""A wide network of ten convolutions, after the layout of cifar10-airbench (Jordan 2024)."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from demur.base.errors import first_line
from demur.base.messages import say
from demur.networks.backbones.backbone import StagedBackbone, conv, scaled


class _Unit(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, pools: bool = False) -> None:
        pool = [nn.MaxPool2d(2)] if pools else []
        super().__init__(conv(inputs, outputs), *pool, nn.BatchNorm2d(outputs), nn.GELU())
        self.pools = pools

    def forward(self, maps: Tensor) -> Tensor:
        may_fuse = self.training and maps.is_cuda and not torch.compiler.is_compiling()
        if may_fuse and (fused := _fused_on(maps.device)):
            return fused(self[0](maps), self[-2], self.pools)
        return super().forward(maps)


@cache
def _fused_on(device: torch.device) -> Callable[..., Tensor] | None:
    """Triton needs Linux, a C compiler and a recent GPU, and each lack fails in its own way."""
    try:
        from demur.networks.backbones.fused import pool_norm_gelu

        pool_norm_gelu(
            torch.zeros(2, 32, 1, 1, device=device), nn.BatchNorm2d(32).to(device), False
        )
    except Exception as error:
        say(f"Training is slower without Triton's kernels: {first_line(error)}")
        return None
    return pool_norm_gelu


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _Unit(inputs, outputs, pools=True)
        self.residual = nn.Sequential(_Unit(outputs, outputs), _Unit(outputs, outputs))

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.down(maps)
        return maps + self.residual(maps)


def shallow(width: float, side: int) -> StagedBackbone:
    stem, first, second, third = (scaled(channels, width) for channels in (32, 128, 384, 512))
    blocks: list[nn.Module] = [_Stage(stem, first), _Stage(first, second), _Stage(second, third)]
    return StagedBackbone(_Unit(3, stem), blocks, third)
