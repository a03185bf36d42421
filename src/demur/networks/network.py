"""A backbone with its normalisation and heads, and the description that builds it again."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.base.errors import DemurError, first_line
from demur.networks import colours
from demur.networks.backbones import stored_vit, timm_backbone
from demur.networks.backbones.backbone import Backbone
from demur.networks.backbones.densenet import densenet
from demur.networks.backbones.pretrained import IMAGENET_MEAN, IMAGENET_STD, TimmSource
from demur.networks.backbones.resnet import resnet, wide_resnet
from demur.networks.backbones.shallow import shallow
from demur.networks.backbones.timm_backbone import TimmBackbone
from demur.networks.contrast import patch_contrast
from demur.networks.heads import CosineHead, class_head, extra_head
from demur.networks.in_turn import in_turn
from demur.networks.quantization import eight_bit, packing
from demur.networks.resizing import resized
from demur.networks.tiles import Tiles, in_context

# name -> function of (width, the image's longer side)
BACKBONES: dict[str, Callable[[float, int], Backbone]] = {
    "shallow": shallow,
    "resnet18-cifar": partial(resnet, (2, 2, 2, 2)),
    "resnet34-cifar": partial(resnet, (3, 4, 6, 3)),
    "wrn-28-10": wide_resnet,
    "densenet-bc-100": densenet,
}

FEATURES, COLOURS = "features", "colours"
_TILES_AT_ONCE = 4


class NetworkOutput(NamedTuple):
    """What a network gives for N images."""

    logits: Tensor  # (N, classes)
    features: Tensor  # (N, features)
    extra: dict[str, Tensor]  # further heads and inner layers, by name

    def map(self, change: Callable[[Tensor], Tensor]) -> "NetworkOutput":
        extra = {name: change(values) for name, values in self.extra.items()}
        return NetworkOutput(change(self.logits), change(self.features), extra)


@dataclass(frozen=True)
class NetworkSpec:
    backbone: str
    classes: int
    size: tuple[int, int]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    width: float = 1.0
    arguments: dict[str, Any] = field(default_factory=dict)  # for timm
    readout: tuple[str, ...] = ()
    head: str = "linear"
    extra_heads: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()  # what the rotation and joint heads tell apart
    frozen: bool = False  # features are unit vectors, and only the head was fitted
    eight_bit: bool = False  # its weights are stored in 8 bits, and a CPU may compute in them
    wrapped: bool = False  # trained elsewhere; `backbone` is "" unless timm can build it
    layer: str | None = None  # where a wrapped network's features are
    channels_last: bool = False  # in that layer's maps
    probe: tuple[float, ...] = ()  # a wrapped network's first outputs for a fixed image
    patch_blocks: tuple[int, ...] = ()  # of a transformer with a readout: where its patches are
    patch_attention: float = 0  # in the first block's patches: the weight of the later attention
    cell_blocks: tuple[int, ...] = ()  # where its cells are
    cell_side: int = 1  # patches
    colours: bool = False  # it also gives each image's colour histogram
    tiles: Tiles | None = None  # in which the backbone sees the image, if not whole

    @property
    def backbone_size(self) -> tuple[int, int]:
        return self.size if self.tiles is None else self.tiles.size

    @property
    def cell_names(self) -> tuple[str, ...]:
        """Under which `NetworkOutput.extra` holds the cells."""
        return tuple(f"cells:{block}" for block in self.cell_blocks)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "NetworkSpec":
        values = _with_tuples(stored)
        if values.get("tiles") is not None:
            values["tiles"] = Tiles(**_with_tuples(values["tiles"]))
        return cls(**values)


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(one) if type(one) is list else one for name, one in stored.items()}


class Classifier(nn.Module):
    """NCHW images from 0 to 1 in, NetworkOutput out: all that the scores know of a network."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(
                name, torch.tensor(values, device="cpu").float().view(1, -1, 1, 1), False
            )

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def set_precision(self, precision: str) -> None:
        """After it has moved to its device. Only a frozen transformer has a choice to make."""

    @property
    def runs_in_eight_bits(self) -> bool:
        return False

    @property
    def is_plain_transformer(self) -> bool:
        """Whether demur's own 8-bit graph can compute its blocks."""
        return False

    def stages(self) -> list[nn.Module]:
        raise NotImplementedError

    def linear_head(self) -> nn.Linear | None:
        """The layer that turns the features into the logits, if one linear layer does."""
        raise NotImplementedError


class Network(Classifier):
    def __init__(self, spec: NetworkSpec, backbone: Backbone | None = None) -> None:
        super().__init__(spec)
        self.backbone = backbone or _random_backbone(spec)
        features = self.backbone.num_features
        self.head = class_head(spec.head, features, spec.classes)
        self.extra_heads = nn.ModuleDict(
            {
                name: extra_head(name, features, spec.classes, len(spec.transforms) + 1)
                for name in spec.extra_heads
            }
        )

    @classmethod
    def from_timm(cls, source: TimmSource, spec: NetworkSpec) -> "Network":
        model, arguments = source.create(*spec.backbone_size)
        spec = replace(spec, backbone=source.architecture, arguments=arguments)
        if source.folder is not None:
            spec = replace(spec, mean=source.mean, std=source.std)
        network = cls(spec, _read_out(model, spec)).eval()
        try:
            with torch.no_grad():
                network.backbone.read(torch.zeros(1, 3, *spec.backbone_size), patches=False)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise DemurError(
                f"{source.architecture} cannot take images of {spec.size[1]} x {spec.size[0]} "
                f"pixels ({first_line(error)}). Give another --size."
            ) from error
        return network

    @property
    def pooling(self) -> str | None:
        return self.backbone.pooling if isinstance(self.backbone, TimmBackbone) else None

    @property
    def patch_grid(self) -> tuple[int, int] | None:
        """Rows and columns, of a transformer that can be given a readout."""
        return (
            cast(TimmBackbone, self.backbone).model.patch_embed.grid_size if self.pooling else None
        )

    @property
    def runs_in_eight_bits(self) -> bool:
        return isinstance(self.backbone, TimmBackbone) and self.backbone.engine is not None

    @property
    def is_plain_transformer(self) -> bool:
        return bool(self.spec.readout) and eight_bit.can_run(self.backbone.model)

    def round_to_eight_bits(self) -> None:
        if not self.is_plain_transformer:
            raise DemurError(f"8 bits need a plain vision transformer, not {self.spec.backbone}.")
        packing.round_weights(self.backbone)
        self.spec = replace(self.spec, eight_bit=True)

    def set_precision(self, precision: str) -> None:
        if self.spec.eight_bit and isinstance(self.backbone, TimmBackbone):
            is_wanted = precision == "int8" or (precision == "auto" and eight_bit.is_faster())
            self.backbone.use_eight_bits(is_wanted and self.mean.device.type == "cpu")

    def variant(self, readout: tuple[str, ...], classes: int) -> "Network":
        """Another readout, and a head still to be fitted, on the same frozen timm weights."""
        spec = replace(self.spec, readout=readout, classes=classes)
        with torch.random.fork_rng(devices=[]):
            variant = Network(spec, _read_out(self.backbone.model, spec))
        for parameter in variant.head.parameters():
            nn.init.zeros_(parameter)
        variant.to(self.mean.device).set_precision("int8" if self.runs_in_eight_bits else "float32")
        return variant.eval().requires_grad_(False)

    def cut_after(self, patch_blocks: tuple[int, ...], attention: float) -> "Network":
        """A transformer that gives these blocks' patches, and loses the blocks after them. Only
        plain blocks give their `attention`."""
        model, depth = cast(TimmBackbone, self.backbone).model, max(patch_blocks) + 1
        model.blocks = model.blocks[:depth]
        arguments = {**self.spec.arguments, "depth": depth}
        attention = attention if eight_bit.can_run(model) else 0
        self.spec = replace(
            self.spec, arguments=arguments, patch_blocks=patch_blocks, patch_attention=attention
        )
        return self.variant(("patches:-1",), self.spec.classes)

    def forward(self, images: Tensor, patches: bool = False) -> NetworkOutput:
        if self.spec.frozen and images.shape[2:] != self.spec.size:
            images = resized(images, self.spec.size)  # another backbone of the model takes more
        features, extra = self._read(images, patches)
        features = normalize(features.float()) if self.spec.frozen else features.float()
        # Heads stay in float32: scores hang on small differences between logits.
        with torch.autocast(images.device.type, enabled=False):
            if patches:
                extra["contrast"] = patch_contrast(images.float(), extra["patches"].shape[1:3])
            if self.spec.colours:
                extra[COLOURS] = colours.colour_histogram(resized(images, (colours.SIDE,) * 2))
            extra |= {name: head(features) for name, head in self.extra_heads.items()}
            if isinstance(self.head, CosineHead):
                extra["cosine"] = self.head.cosines(features)
            return NetworkOutput(self.head(features), features, extra)

    def _read(self, images: Tensor, patches: bool) -> tuple[Tensor, dict[str, Tensor]]:
        if (tiles := self.spec.tiles) is None:
            return self.backbone.read(self.normalised(images), patches)
        shrunk, count = resized(images, tiles.size), images.shape[0]
        if not patches:
            return self.backbone.read(self.normalised(shrunk), patches)

        def read(some: Tensor) -> tuple[Tensor, Tensor]:
            features, extra = self.backbone.read(self.normalised(some), patches)
            return features, extra["patches"]

        both = torch.cat([shrunk, tiles.cut(images)])
        # For 8 bits, ONNX Runtime measures other networks' ranges, and cannot see into a loop.
        is_flat = torch.compiler.is_exporting() and not self.is_plain_transformer
        features, grids = read(both) if is_flat else in_turn(read, both, _TILES_AT_ONCE)
        return features[:count], {"patches": in_context(tiles.joined(grids[count:]), grids[:count])}

    def stages(self) -> list[nn.Module]:
        return self.backbone.stages()

    def linear_head(self) -> nn.Linear | None:
        return self.head if isinstance(self.head, nn.Linear) else None


def _read_out(model: Any, spec: NetworkSpec) -> TimmBackbone:
    cells = dict(zip(spec.cell_names, spec.cell_blocks, strict=True))
    return TimmBackbone(
        model, spec.readout, spec.patch_blocks, cells, spec.cell_side, spec.patch_attention
    )


def _random_backbone(spec: NetworkSpec) -> Backbone:
    if spec.backbone in BACKBONES:
        return BACKBONES[spec.backbone](spec.width, max(spec.size))
    is_stored = spec.eight_bit and spec.readout  # then its weights come from a file
    model = stored_vit.create(spec.backbone, spec.arguments) if is_stored else None
    model = model or timm_backbone.create(spec.backbone, spec.arguments)
    return _read_out(model, spec)
