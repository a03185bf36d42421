"""DINOv2 for weights from a model file. It answers to timm's names and gives timm's results, and
spares `predict` the import of timm, which takes as long as that of torch."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_NAME = re.compile(r"vit_(small|base|large)_patch14(_reg4)?_dinov2")
_SIZES = {
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}
_PATCH, _EPSILON = 14, 1e-6


def create(architecture: str, arguments: dict[str, Any]) -> "VisionTransformer | None":
    """With weights still to be loaded. None for any other network."""
    named = _NAME.fullmatch(architecture)
    if named is None or arguments.keys() - _SIZES["small"].keys() != {"img_size"}:
        return None
    return VisionTransformer(registers=4 if named[2] else 0, **{**_SIZES[named[1]], **arguments})


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        by_head = self.qkv(tokens).unflatten(2, (3, self.num_heads, self.head_dim))
        query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind()
        attended = scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.act = nn.Linear(width, 4 * width), nn.GELU()
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(tokens)))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.attn, self.mlp = Attention(width, heads), Mlp(width)
        self.ls1, self.ls2 = LayerScale(width), LayerScale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class PatchEmbed(nn.Module):
    def __init__(self, width: int, size: Sequence[int]) -> None:
        super().__init__()
        self.grid_size = size[0] // _PATCH, size[1] // _PATCH
        self.proj = nn.Conv2d(3, width, _PATCH, _PATCH)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class VisionTransformer(nn.Module):
    global_pool = "token"

    def __init__(
        self, img_size: Sequence[int], embed_dim: int, depth: int, num_heads: int, registers: int
    ) -> None:
        super().__init__()
        self.embed_dim = self.num_features = embed_dim
        self.num_prefix_tokens = 1 + registers
        self.feature_info = [{"module": f"blocks.{index}"} for index in range(depth)]
        self.patch_embed, self.norm_pre = PatchEmbed(embed_dim, img_size), nn.Identity()
        rows, columns = self.patch_embed.grid_size
        self.cls_token = nn.Parameter(torch.empty(1, 1, embed_dim))
        self.reg_token = nn.Parameter(torch.empty(1, registers, embed_dim)) if registers else None
        self.pos_embed = nn.Parameter(torch.empty(1, rows * columns + (not registers), embed_dim))
        self.blocks = nn.Sequential(*(Block(embed_dim, num_heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(embed_dim, _EPSILON)

    def _pos_embed(self, patches: Tensor) -> Tensor:
        count = patches.shape[0]
        first = self.cls_token.expand(count, -1, -1)
        if self.reg_token is None:
            return torch.cat([first, patches], dim=1) + self.pos_embed
        registers = self.reg_token.expand(count, -1, -1)
        return torch.cat([first, registers, patches + self.pos_embed], dim=1)

    def forward_intermediates(
        self, images: Tensor, indices: Sequence[int], **_: Any
    ) -> list[Tensor]:
        """All the tokens after one block."""
        (index,) = indices
        return [self.blocks[: index + 1](self._pos_embed(self.patch_embed(images)))]
