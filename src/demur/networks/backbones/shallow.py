"""A wide network of ten convolutions, after the layout of cifar10-airbench (Jordan 2024)."""

from torch import Tensor, nn

from demur.networks.backbones.backbone import StagedBackbone, conv, scaled


def _unit(inputs: int, outputs: int, *pool: nn.Module) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), *pool, nn.BatchNorm2d(outputs), nn.GELU())


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _unit(inputs, outputs, nn.MaxPool2d(2))
        self.residual = nn.Sequential(_unit(outputs, outputs), _unit(outputs, outputs))

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.down(maps)
        return maps + self.residual(maps)


def shallow(width: float, side: int) -> StagedBackbone:
    stem, first, second, third = (scaled(channels, width) for channels in (32, 128, 384, 512))
    blocks: list[nn.Module] = [_Stage(stem, first), _Stage(first, second), _Stage(second, third)]
    return StagedBackbone(_unit(3, stem), blocks, third)
