"""ResNet-18 and -34 (He et al. 2016) and WideResNet-28-10 (Zagoruyko and Komodakis 2016)."""

from torch import Tensor, nn

from demur.networks.backbones.backbone import StagedBackbone, conv, scaled

LARGEST_SMALL_SIDE = 64


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            conv(inputs, outputs, stride=stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            conv(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.shortcut = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
        self.activation = nn.ReLU()

    def forward(self, maps: Tensor) -> Tensor:
        return self.activation(self.shortcut(maps) + self.residual(maps))


class _PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.residual = nn.Sequential(
            conv(inputs, outputs, stride=stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            conv(outputs, outputs),
        )
        self.shortcut = (
            conv(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else None
        )

    def forward(self, maps: Tensor) -> Tensor:
        active = self.activation(maps)
        return (maps if self.shortcut is None else self.shortcut(active)) + self.residual(active)


def _stages(
    block: type[nn.Module], channels: list[int], depths: tuple[int, ...]
) -> list[nn.Module]:
    return [
        nn.Sequential(
            block(channels[index], channels[index + 1], 2 if index else 1),
            *(block(channels[index + 1], channels[index + 1], 1) for _ in range(depth - 1)),
        )
        for index, depth in enumerate(depths)
    ]


def resnet(depths: tuple[int, ...], width: float, side: int) -> StagedBackbone:
    """A 3 x 3 stem for small images; above 64 pixels, the 7 x 7 stem and its max-pool."""
    channels = [scaled(count, width) for count in (64, 64, 128, 256, 512)]
    small = side <= LARGEST_SMALL_SIDE
    stem = nn.Sequential(
        conv(3, channels[0]) if small else conv(3, channels[0], 7, stride=2),
        nn.BatchNorm2d(channels[0]),
        nn.ReLU(),
        *([] if small else [nn.MaxPool2d(3, 2, padding=1)]),
    )
    return StagedBackbone(stem, _stages(_Block, channels, depths), channels[-1])


def wide_resnet(width: float, side: int) -> StagedBackbone:
    channels = [scaled(count, width) for count in (16, 160, 320, 640)]
    blocks = _stages(_PreActivationBlock, channels, (4, 4, 4))
    blocks[-1] = nn.Sequential(blocks[-1], nn.BatchNorm2d(channels[-1]), nn.ReLU())
    return StagedBackbone(conv(3, channels[0]), blocks, channels[-1])
