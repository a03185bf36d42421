"""Any timm model as a backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.base.errors import DemurError
from demur.networks.backbone import Backbone

# Arguments come from model files, so none may name a file to open or ask for a download.
ARGUMENTS = frozenset({"img_size", "global_pool", "embed_dim", "depth", "num_heads", "patch_size"})

LAST_FOUR = ("class:-4", "class:-3", "class:-2", "class:-1")
WITH_PATCHES = (*LAST_FOUR, "patches:-5")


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
    `class:-1` (the last block's class token) or `patches:-5` (a block's mean patch token)."""

    def __init__(self, model: Any, readout: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.readout = model, tuple(readout)
        pooled = getattr(model, "head_hidden_size", None) or model.num_features
        self.num_features = model.num_features * len(readout) if readout else pooled

    @property
    def has_tokens(self) -> bool:
        """Whether a readout is possible, and the usual features are `class:-1`."""
        plain_transformer = type(self.model).__name__ == "VisionTransformer"
        return (
            plain_transformer and self.model.global_pool == "token" and len(self.model.blocks) > 4
        )

    def stages(self) -> list[nn.Module]:
        return stages_of(self.model)

    def forward(self, images: Tensor) -> Tensor:
        if not self.readout:
            return self.model(images)
        depth = len(self.model.blocks)
        wanted = [(part.split(":")[0], int(part.split(":")[1]) % depth) for part in self.readout]
        tokens = self._tokens(
            images, min(block for _, block in wanted), ("patches", depth - 1) in wanted
        )
        parts = []
        for kind, block in wanted:
            rows = slice(1) if kind == "class" else slice(self.model.num_prefix_tokens, None)
            parts.append(normalize(self.model.norm(tokens[block][:, rows]).mean(dim=1).float()))
        return torch.cat(parts, dim=1)

    def _tokens(self, images: Tensor, first: int, needs_last_patches: bool) -> dict[int, Tensor]:
        """What each block from `first` on gives. The last one's MLP sees only what is read."""
        *earlier, last = self.model.blocks
        first = min(first, len(earlier) - 1)
        ((patches, prefix),) = self.model.forward_intermediates(
            images,
            indices=[first],
            return_prefix_tokens=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        tokens = {first: torch.cat([prefix, patches], dim=1)}
        for index in range(first + 1, len(earlier)):
            tokens[index] = earlier[index](tokens[index - 1])
        before = tokens[len(earlier) - 1]
        if needs_last_patches or type(last).__name__ != "Block":
            return {**tokens, len(earlier): last(before)}
        attended = (before + last.ls1(last.attn(last.norm1(before))))[:, :1]
        return {**tokens, len(earlier): attended + last.ls2(last.mlp(last.norm2(attended)))}
