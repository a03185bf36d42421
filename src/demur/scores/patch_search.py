"""The nearest patch in each of a bank's nearest images, in one block. All are unit vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from demur.base.products import dot_products

# Each has a product with every patch of the bank. Past 32 MB, glibc maps memory afresh each time.
ROWS_AT_ONCE = 256
_SPARE_IMAGES, _LISTED_OF_EACH = 4, 2  # in a short list


def in_eight_bits(patches: Tensor) -> Tensor:
    """Their lengths are all 1, so no scale is kept."""
    scaled = patches * (127 / patches.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12))
    return scaled.nan_to_num().round().to(torch.int8)


class Nearest(NamedTuple):
    cosines: Tensor  # (..., count), the highest first
    images: Tensor  # of the bank
    places: Tensor  # among that image's patches
    matches: Callable[[], Tensor]  # for each of the bank's, its highest cosine, to 0.001

    def pick(self, values: Tensor) -> Tensor:
        """Theirs in each block, of the bank's (blocks, images, patches, ...)."""
        blocks = zip(values, self.images, self.places, strict=True)
        return torch.stack([own[images, places] for own, images, places in blocks])

    @classmethod
    def stacked(cls, blocks: Sequence["Nearest"]) -> "Nearest":
        return cls(
            torch.stack([one.cosines for one in blocks]),
            torch.stack([one.images for one in blocks]),
            torch.stack([one.places for one in blocks]),
            lambda: torch.stack([one.matches() for one in blocks]),
        )


class PatchSearch:
    """Of a bank of (images, patches, features)."""

    def __init__(self, bank: Tensor) -> None:
        self.bank, self.shape = bank.flatten(0, 1).float(), bank.shape[:2]

    def nearest(self, patches: Tensor, count: int, barred: Tensor | None = None) -> Nearest:
        """The `barred` images count as opposite to every patch."""
        products = dot_products(patches, self.bank).unflatten(-1, self.shape)
        if barred is not None:
            products.index_fill_(-2, barred, -1)
        in_each = products.max(dim=-1)
        best = in_each.values.topk(min(count, self.shape[0]), dim=-1)
        places = in_each.indices.gather(-1, best.indices)
        return Nearest(best.values, best.indices, places, lambda: products.amax(dim=-3))


class EightBitSearch(PatchSearch):
    """Products in 8 bits draw up a short list, and float32 ranks it.

    Each rounded patch is scaled to length 1, so that rounding hardly moves its cosine with a near
    one. One step for the whole bank would be quicker, but would miss neighbours in a dense bank.
    """

    def __init__(self, bank: Tensor) -> None:
        self.bank, self.shape = bank.flatten(0, 1), bank.shape[:2]
        self.rounded = in_eight_bits(self.bank.float())
        self.steps = _steps(self.rounded)

    def nearest(self, patches: Tensor, count: int, barred: Tensor | None = None) -> Nearest:
        rounded = in_eight_bits(patches)
        # A patch's own step changes no rank, so only `matches` applies it.
        whole = torch._int_mm(rounded.flatten(0, -2), self.rounded.T)
        products = whole.view(torch.float32).copy_(whole).mul_(self.steps)  # in the same memory
        products = products.view(*patches.shape[:-1], *self.shape)
        if barred is not None:
            products.index_fill_(-2, barred, -torch.inf)
        roughly, images, places = _short_list(products, count + _SPARE_IMAGES)
        listed = embedding((images[..., None] * self.shape[1] + places).flatten(-2), self.bank)
        exact = (listed.float() @ patches[..., None]).view_as(places)
        in_each = exact.masked_fill_(roughly.isinf(), -1).max(dim=-1, keepdim=True)
        best = in_each.values[..., 0].topk(min(count, self.shape[0]), dim=-1)
        places = places.gather(-1, in_each.indices)[..., 0].gather(-1, best.indices)

        def matches() -> Tensor:
            return (products * _steps(rounded)[..., None, None]).amax(dim=-3).clamp(min=-1)

        return Nearest(best.values, images.gather(-1, best.indices), places, matches)


def _short_list(products: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The highest products in the `count` images with the highest; those images; their places."""
    *outer, size, each = products.shape
    images = products.amax(dim=-1).topk(min(count, size), dim=-1).indices
    firsts = size * torch.arange(images.shape[:-1].numel()).view(*outer, 1)
    theirs = embedding(firsts + images, products.view(-1, each))  # far quicker than `gather`
    highest = theirs.topk(min(_LISTED_OF_EACH, each), dim=-1)
    return highest.values, images, highest.indices


def _steps(rounded: Tensor) -> Tensor:
    return 1 / rounded.float().norm(dim=-1).clamp(min=1)


def quickest_search(bank: Tensor) -> PatchSearch:
    """PyTorch 2.11 has quick 8-bit products for AVX-512 VNNI alone."""
    is_quick = bank.is_cpu and torch.cpu.get_capabilities().get("avx512_vnni")
    return EightBitSearch(bank) if is_quick else PatchSearch(bank)
