"""Any timm model as a backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize

from demur.base.errors import DemurError
from demur.networks.backbones.backbone import Backbone
from demur.networks.quantization import eight_bit, packing
from demur.networks.quantization.eight_bit import ATTENTION

# Arguments come from model files, so none may name a file to open or ask for a download.
ARGUMENTS = frozenset(
    {"img_size", "global_pool", "embed_dim", "depth", "num_heads", "patch_size", "act_layer"}
)

Readout = tuple[str, ...]


def create(architecture: str, arguments: dict[str, Any], classes: int = 0) -> Any:
    """A timm model with random weights."""
    import timm

    check(architecture, arguments)
    return timm.create_model(architecture, pretrained=False, num_classes=classes, **arguments)


def check(architecture: str, arguments: dict[str, Any]) -> None:
    import timm

    if ":" in architecture or not timm.is_model(architecture):
        raise DemurError(f"timm {timm.__version__} has no '{architecture}'. Upgrade timm.")
    if refused := arguments.keys() - ARGUMENTS:
        raise DemurError(f"demur cannot store the timm arguments {sorted(refused)}.")


def stages_of(model: Any) -> list[nn.Module]:
    info = getattr(model, "feature_info", [])
    names = [stage["module"] for stage in getattr(info, "info", info)]
    modules = dict(model.named_modules())
    return [modules[name] for name in names if name in modules]


class TimmBackbone(Backbone):
    """`readout` lists what a vision transformer gives instead of its usual features, such as
    `class:-1` (the last block's class token), `patches:-5` (a block's mean patch token) or
    `pooled:-1` (what its own attention pooling makes of a block). With a readout, its patches
    are those of `patch_blocks`, side by side. To the first one's it adds what attention adds
    from there to the last, at a length of `patch_attention`. `cells` names blocks whose patches it
    also gives, averaged over squares of `cell_side`."""

    def __init__(
        self,
        model: Any,
        readout: Sequence[str] = (),
        patch_blocks: Sequence[int] = (),
        cells: Mapping[str, int] | None = None,
        cell_side: int = 1,
        patch_attention: float = 0,
    ) -> None:
        super().__init__()
        self.model, self.readout, self.patch_blocks = model, tuple(readout), tuple(patch_blocks)
        self.cells = {name: block % len(model.blocks) for name, block in (cells or {}).items()}
        self.cell_side, self.patch_attention = cell_side, patch_attention
        self._summed = range(patch_blocks[0] + 1, patch_blocks[-1] + 1) if patch_attention else ()
        pooled = getattr(model, "head_hidden_size", None) or model.num_features
        self.num_features = model.num_features * len(readout) if readout else pooled
        self.engine: eight_bit.EightBitBlocks | None = None

    @property
    def pooling(self) -> str | None:
        """`token` or `map` for a transformer that can be given a readout."""
        kinds = ("VisionTransformer", "Dinov2", "Siglip")
        is_plain = type(self.model).__name__ in kinds and len(self.model.blocks) > 4
        pooling = self.model.global_pool if is_plain else None
        return pooling if pooling in ("token", "map") else None

    def use_eight_bits(self, enabled: bool) -> None:
        if not enabled:
            packing.unpack(self.model)
        if enabled != (self.engine is not None):
            blocks, class_only = list(self._blocks_read), self._is_last_class_only
            engine = eight_bit.EightBitBlocks(self.model, blocks, class_only, self._summed)
            self.engine = engine if enabled else None

    @property
    def _wanted(self) -> list[tuple[str, int]]:
        parts = (part.split(":") for part in self.readout)
        return [(kind, int(block) % len(self.model.blocks)) for kind, block in parts]

    @property
    def _blocks_read(self) -> set[int]:
        return {*(block for _, block in self._wanted), *self.patch_blocks, *self.cells.values()}

    @property
    def _is_last_class_only(self) -> bool:
        last = len(self.model.blocks) - 1
        kinds = {kind for kind, block in self._wanted if block == last}
        return kinds == {"class"} and last not in (*self.patch_blocks, *self.cells.values())

    def stages(self) -> list[nn.Module]:
        return stages_of(self.model)

    def forward(self, images: Tensor) -> Tensor:
        return self._features(self._blocks(images)) if self.readout else self.model(images)

    def read(self, images: Tensor, patches: bool) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.readout or (patches and not self.patch_blocks):
            return super().read(images, patches)
        tokens = self._blocks(images)

        def grid(block: int) -> Tensor:
            return self.as_grid(self.model.norm(tokens[block]), self.model).float()

        extra = {name: self._cells(grid(block)) for name, block in self.cells.items()}
        if patches:
            units = [normalize(grid(block), dim=3) for block in self.patch_blocks]
            if self._summed:
                added = normalize(self.as_grid(tokens[ATTENTION], self.model).float(), dim=3)
                units[0] = normalize(units[0] + self.patch_attention * added, dim=3)
            extra["patches"] = torch.cat(units, dim=3) / len(units) ** 0.5
        return self._features(tokens), extra

    def _cells(self, grid: Tensor) -> Tensor:
        pooled = avg_pool2d(grid.permute(0, 3, 1, 2), self.cell_side, ceil_mode=True)
        return normalize(pooled.permute(0, 2, 3, 1), dim=3)

    def as_grid(self, output: Tensor, stage: nn.Module) -> Tensor:
        if output.ndim == 4:
            return output if "Swin" in type(stage).__name__ else super().as_grid(output, stage)
        patches = output[:, getattr(self.model, "num_prefix_tokens", 0) :]
        return patches.unflatten(1, self.model.patch_embed.grid_size)

    def _blocks(self, images: Tensor) -> dict[int, Tensor]:
        model = self.model
        if self.engine is None or eight_bit.is_suspended():
            first = min(self._blocks_read)
            return self._tokens(images, first)
        return self.engine(model.norm_pre(model._pos_embed(model.patch_embed(images))))

    def _features(self, tokens: dict[int, Tensor]) -> Tensor:
        parts = [self._read(kind, tokens[block]) for kind, block in self._wanted]
        return torch.cat([normalize(part.float()) for part in parts], dim=1)

    def _read(self, kind: str, tokens: Tensor) -> Tensor:
        if kind == "pooled":
            return self.model.attn_pool(self.model.norm(tokens))
        rows = slice(1) if kind == "class" else slice(self.model.num_prefix_tokens, None)
        return self.model.norm(tokens[:, rows]).mean(dim=1)

    def _tokens(self, images: Tensor, first: int) -> dict[int, Tensor]:
        """What each block from `first` on gives. The last one's MLP sees only what is read."""
        last = len(self.model.blocks) - 1
        first = min(first, last - 1)
        (found,) = self.model.forward_intermediates(
            images,
            indices=[first],
            return_prefix_tokens=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        patches, prefix = found if isinstance(found, tuple) else (found, None)
        tokens = {first: patches if prefix is None else torch.cat([prefix, patches], dim=1)}
        for index in range(first + 1, last + 1):
            block, before = self.model.blocks[index], tokens[index - 1]
            is_cut = index == last and self._is_last_class_only and type(block).__name__ == "Block"
            if not is_cut and index not in self._summed:
                tokens[index] = block(before)
                continue
            added = block.ls1(block.attn(block.norm1(before)))
            if index in self._summed:
                tokens[ATTENTION] = tokens.get(ATTENTION, 0) + added
            attended = (before + added)[:, :1] if is_cut else before + added
            tokens[index] = attended + block.ls2(block.mlp(block.norm2(attended)))
        return tokens
