"""What a Network needs from a backbone."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.base.errors import DemurError


class Backbone(nn.Module):
    """Normalised NCHW images in, one feature vector each out."""

    num_features: int

    def stages(self) -> list[nn.Module]:
        """The modules whose outputs stand for the network's depths: a stem and its blocks."""
        raise NotImplementedError

    def read(self, images: Tensor, patches: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The features, and whatever else it gives, by name."""
        if not patches:
            return self(images), {}
        features, grid = self._with_patches(images)
        return features, {"patches": grid}

    def _with_patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and those of each place: (N, rows, columns, channels), of length 1."""
        stages, seen = self.stages(), []
        if not stages:
            raise DemurError("Heat maps need a backbone with stages or blocks.")
        # The last stage of a CNN, or a transformer's last quarter, knows classes more than places.
        stage = stages[-1 - max(1, len(stages) // 4)] if len(stages) > 1 else stages[0]
        with stage.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            features = self(images)
        return features, normalize(self.as_grid(seen[-1], stage).float(), dim=3)

    def as_grid(self, output: Tensor, stage: nn.Module) -> Tensor:
        """A stage's output, with its channels last."""
        return output.permute(0, 2, 3, 1)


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
