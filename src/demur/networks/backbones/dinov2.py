"""DINOv2 weights as their authors publish them, renamed for timm."""

import re

import torch
from torch import Tensor

from demur.base.errors import DemurError

_SIZES = {384: "small", 768: "base", 1024: "large"}
_RENAMES = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


def architecture_for(hidden_size: int, registers: int) -> str:
    if hidden_size not in _SIZES or registers not in (0, 4):
        raise DemurError("demur reads DINOv2 small, base and large, not this size.")
    return f"vit_{_SIZES[hidden_size]}_patch14{'_reg4' if registers else ''}_dinov2"


def to_timm(weights: dict[str, Tensor], grid: tuple[int, int]) -> dict[str, Tensor]:
    from timm.layers import resample_abs_pos_embed

    # A saved classifier holds the backbone under its family's name.
    weights = {re.sub(r"^dinov2(_with_registers)?\.", "", key): one for key, one in weights.items()}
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
    # The authors antialias only with registers; timm then keeps no position for the class token.
    has_registers = "reg_token" in renamed
    table = resample_abs_pos_embed(renamed["pos_embed"], list(grid), antialias=has_registers)
    if has_registers:
        renamed["cls_token"], table = renamed["cls_token"] + table[:, :1], table[:, 1:]
    return {**renamed, "pos_embed": table}
