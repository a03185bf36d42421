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

    if ":" in architecture or not timm.is_model(architecture):
        raise DemurError(f"timm {timm.__version__} has no '{architecture}'. Upgrade timm.")
    if refused := arguments.keys() - ARGUMENTS:
        raise DemurError(f"demur cannot store the timm arguments {sorted(refused)}.")
    return timm.create_model(architecture, pretrained=False, num_classes=classes, **arguments)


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
        blocks = sorted({block for _, block in wanted})
        tokens = self.model.forward_intermediates(
            images,
            indices=blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        parts = []
        for kind, block in wanted:
            patches, prefix = tokens[blocks.index(block)]
            parts.append(normalize((prefix[:, 0] if kind == "class" else patches.mean(1)).float()))
        return torch.cat(parts, dim=1)
