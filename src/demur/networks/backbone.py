"""What a Network needs from a backbone."""

from collections import OrderedDict

from torch import Tensor, nn


class Backbone(nn.Module):
    """Normalised NCHW images in, one feature vector each out."""

    num_features: int

    def stages(self) -> list[nn.Module]:
        """The modules whose outputs stand for the network's depths: a stem and its blocks."""
        raise NotImplementedError


class StagedBackbone(Backbone):
    """Stages in a row, then a global average."""

    def __init__(self, stem: nn.Module, blocks: list[nn.Module], num_features: int) -> None:
        super().__init__()
        named = {f"block{number}": block for number, block in enumerate(blocks, start=1)}
        self.body = nn.Sequential(OrderedDict(stem=stem, **named))
        self.num_features = num_features

    def stages(self) -> list[nn.Module]:
        return list(self.body)

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images).mean(dim=(2, 3))


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def scaled(channels: int, width: float, least: int = 8) -> int:
    return max(least, round(channels * width / 8) * 8)
