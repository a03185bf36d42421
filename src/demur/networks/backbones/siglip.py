"""SigLIP's image tower as its authors publish it, renamed for timm."""

import re
from typing import Any

import torch
from torch import Tensor

from demur.base.errors import DemurError

MEAN = STD = (0.5, 0.5, 0.5)
ARGUMENTS = {"act_layer": "gelu_tanh"}
_SIZES = {768: "base", 1024: "large"}
_RENAMES = (
    (r"^embeddings\.patch_embedding", "patch_embed.proj"),
    (r"^encoder\.layers", "blocks"),
    (r"self_attn\.out_proj", "attn.proj"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"^post_layernorm", "norm"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
)


def architecture_for(tower: dict[str, Any]) -> str:
    width = tower.get("hidden_size", 768)
    if width not in _SIZES or tower.get("patch_size", 16) != 16:
        raise DemurError("demur reads SigLIP base and large with patches of 16, not this size.")
    return f"vit_{_SIZES[width]}_patch16_siglip_256"


def to_timm(weights: dict[str, Tensor], grid: tuple[int, int]) -> dict[str, Tensor]:
    from timm.layers import resample_abs_pos_embed

    tower = {key.removeprefix("vision_model."): tensor for key, tensor in weights.items()}
    table = tower["embeddings.position_embedding.weight"][None]
    renamed = {"pos_embed": resample_abs_pos_embed(table, list(grid), num_prefix_tokens=0)}
    for key, tensor in tower.items():
        if ".q_proj." in key:
            parts = [tower[key.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            key, tensor = key.replace("self_attn.q_proj", "attn.qkv"), torch.cat(parts)
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for kind in ("weight", "bias"):
        query, *others = tower[f"head.attention.in_proj_{kind}"].chunk(3)
        renamed |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": torch.cat(others)}
    return renamed
