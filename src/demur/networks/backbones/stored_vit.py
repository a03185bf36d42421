"""DINOv2 and SigLIP for weights from a model file. They answer to timm's names and give timm's
results, and spare `predict` the import of timm, which takes as long as that of torch."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from demur.networks.backbones import siglip

_DINOV2 = re.compile(r"vit_(small|base|large)_patch14(_reg4)?_dinov2")
_SIGLIP = re.compile(r"vit_(base|large)_patch16_siglip_256")
_SIZES: dict[str, dict[str, Any]] = {
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}
_EPSILON = 1e-6


def create(architecture: str, arguments: dict[str, Any]) -> "VisionTransformer | None":
    """With weights still to be loaded. None for any other network."""
    sizes = {name: one for name, one in arguments.items() if name in ("img_size", *_SIZES["base"])}
    others = {name: one for name, one in arguments.items() if name not in sizes}
    if (named := _DINOV2.fullmatch(architecture)) and "img_size" in sizes and not others:
        return Dinov2(registers=4 if named[2] else 0, **_SIZES[named[1]] | sizes)
    if (named := _SIGLIP.fullmatch(architecture)) and "img_size" in sizes:
        return Siglip(**_SIZES[named[1]] | sizes) if others == siglip.ARGUMENTS else None
    return None


def _attended(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    by_head = (one.unflatten(2, (heads, -1)).transpose(1, 2) for one in (query, key, value))
    return scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, dim=2)
        return self.proj(_attended(query, key, value, self.num_heads))


class GELUTanh(nn.GELU):
    def __init__(self) -> None:
        super().__init__("tanh")


class Mlp(nn.Module):
    def __init__(self, width: int, activation: type[nn.GELU]) -> None:
        super().__init__()
        self.fc1, self.act = nn.Linear(width, 4 * width), activation()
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
    def __init__(
        self, width: int, heads: int, activation: type[nn.GELU], scale: type[nn.Module]
    ) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.attn, self.mlp = Attention(width, heads), Mlp(width, activation)
        self.ls1, self.ls2 = scale(width), scale(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class AttentionPool(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.latent = heads, nn.Parameter(torch.empty(1, 1, width))
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.proj, self.norm = nn.Linear(width, width), nn.LayerNorm(width, _EPSILON)
        self.mlp = Mlp(width, GELUTanh)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.q(self.latent.expand(tokens.shape[0], -1, -1))
        key, value = self.kv(tokens).chunk(2, dim=2)
        pooled = self.proj(_attended(query, key, value, self.num_heads))
        return (pooled + self.mlp(self.norm(pooled)))[:, 0]


class PatchEmbed(nn.Module):
    def __init__(self, width: int, size: Sequence[int], patch: int) -> None:
        super().__init__()
        self.grid_size = size[0] // patch, size[1] // patch
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        self.proj = nn.Conv2d(3, width, patch, patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class VisionTransformer(nn.Module):
    def __init__(self, patch_embed: PatchEmbed, blocks: Sequence[Block], placed: int = 0) -> None:
        """`placed` counts the tokens that have a position, besides the patches."""
        super().__init__()
        self.embed_dim = self.num_features = width = patch_embed.proj.out_channels
        self.feature_info = [{"module": f"blocks.{index}"} for index in range(len(blocks))]
        self.patch_embed, self.norm_pre = patch_embed, nn.Identity()
        self.pos_embed = nn.Parameter(torch.empty(1, patch_embed.num_patches + placed, width))
        self.blocks, self.norm = nn.Sequential(*blocks), nn.LayerNorm(width, _EPSILON)

    def _pos_embed(self, patches: Tensor) -> Tensor:
        return patches + self.pos_embed

    def forward_intermediates(
        self, images: Tensor, indices: Sequence[int], **_: Any
    ) -> list[Tensor]:
        """All the tokens after one block."""
        (index,) = indices
        return [self.blocks[: index + 1](self._pos_embed(self.patch_embed(images)))]


class Dinov2(VisionTransformer):
    global_pool = "token"

    def __init__(
        self, img_size: Sequence[int], embed_dim: int, depth: int, num_heads: int, registers: int
    ) -> None:
        blocks = [Block(embed_dim, num_heads, nn.GELU, LayerScale) for _ in range(depth)]
        super().__init__(PatchEmbed(embed_dim, img_size, 14), blocks, placed=not registers)
        self.num_prefix_tokens = 1 + registers
        self.cls_token = nn.Parameter(torch.empty(1, 1, embed_dim))
        self.reg_token = nn.Parameter(torch.empty(1, registers, embed_dim)) if registers else None

    def _pos_embed(self, patches: Tensor) -> Tensor:
        count = patches.shape[0]
        first = self.cls_token.expand(count, -1, -1)
        if self.reg_token is None:
            return torch.cat([first, patches], dim=1) + self.pos_embed
        registers = self.reg_token.expand(count, -1, -1)
        return torch.cat([first, registers, patches + self.pos_embed], dim=1)


class Siglip(VisionTransformer):
    global_pool, num_prefix_tokens = "map", 0

    def __init__(self, img_size: Sequence[int], embed_dim: int, depth: int, num_heads: int) -> None:
        blocks = [Block(embed_dim, num_heads, GELUTanh, nn.Identity) for _ in range(depth)]
        super().__init__(PatchEmbed(embed_dim, img_size, 16), blocks)
        self.attn_pool = AttentionPool(embed_dim, num_heads)
