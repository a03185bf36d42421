"""DINOv2 weights as their authors publish them, renamed for timm."""

import re

import torch
from torch import Tensor

from demur.base.errors import DemurError

ARCHITECTURES = {
    384: "vit_small_patch14_dinov2",
    768: "vit_base_patch14_dinov2",
    1024: "vit_large_patch14_dinov2",
}
_RENAMES = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


def architecture_for(hidden_size: int) -> str:
    if hidden_size not in ARCHITECTURES:
        raise DemurError("demur reads DINOv2 small, base and large, not this size.")
    return ARCHITECTURES[hidden_size]


def to_timm(weights: dict[str, Tensor], grid: tuple[int, int]) -> dict[str, Tensor]:
    from timm.layers import resample_abs_pos_embed

    renamed = {}
    for key, tensor in weights.items():
        if "mask_token" in key or ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            parts = [weights[key.replace("query", part)] for part in ("query", "key", "value")]
            key, tensor = key.replace("attention.attention.query", "attn.qkv"), torch.cat(parts)
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    # Without antialiasing, as the authors resample it; timm's default antialiases.
    renamed["pos_embed"] = resample_abs_pos_embed(renamed["pos_embed"], list(grid), antialias=False)
    return renamed
