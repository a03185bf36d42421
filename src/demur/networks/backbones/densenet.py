"""DenseNet-BC-100 with growth rate 12 (Huang et al. 2017)."""

import torch
from torch import Tensor, nn

from demur.networks.backbones.backbone import StagedBackbone, conv

_LAYERS_PER_BLOCK = 16


def _activated(channels: int, *then: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), *then)


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.narrow = _activated(inputs, conv(inputs, 4 * growth, 1))
        self.grow = _activated(4 * growth, conv(4 * growth, growth))

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps, self.grow(self.narrow(maps))], dim=1)


def densenet(width: float, side: int) -> StagedBackbone:
    growth = max(1, round(12 * width))
    channels = 2 * growth
    blocks: list[nn.Module] = []
    for is_last in (False, False, True):
        layers = [_DenseLayer(channels + i * growth, growth) for i in range(_LAYERS_PER_BLOCK)]
        channels += _LAYERS_PER_BLOCK * growth
        if is_last:
            blocks.append(nn.Sequential(*layers, _activated(channels)))
        else:
            transition = _activated(channels, conv(channels, channels // 2, 1), nn.AvgPool2d(2))
            blocks.append(nn.Sequential(*layers, transition))
            channels //= 2
    return StagedBackbone(conv(3, 2 * growth), blocks, channels)
