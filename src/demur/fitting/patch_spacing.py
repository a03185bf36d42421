"""How far each of a bank's patches is from other images' patches."""

from typing import NamedTuple

import torch
from torch import Tensor

from demur.base.concat import joined
from demur.fitting.patch_variation import MOST_COPIES, likeness_to_others
from demur.scores.patch_search import Nearest

_COUNTED = 10  # images
_LISTED = _COUNTED + 1 + MOST_COPIES  # enough to do without an image and its near copies


class Spacing(NamedTuple):
    """Both are (blocks, images, patches, other images), the nearest of those first."""

    apart: Tensor
    others: Tensor

    @classmethod
    def of(cls, bank: Tensor) -> "Spacing":
        """From (blocks, images, patches, features)."""
        blocks, images, each, _ = bank.shape
        count = min(_LISTED, max(1, images - 1))
        nearest = (
            likeness.amax(dim=2).topk(count, dim=1)
            for block in bank
            for likeness, _ in likeness_to_others(block.flatten(0, 1), each)
        )
        likeness, others = joined(nearest, blocks * images * each)
        shape = blocks, images, each, count
        return cls(1 - likeness.view(shape), others.view(shape))

    def whole(self) -> Tensor:
        """Of every patch, as (blocks, patches)."""
        return self.apart[..., :_COUNTED].mean(dim=-1).flatten(1)

    def without(self, is_barred: Tensor, nearest: Nearest) -> Tensor:
        """Of the `nearest`. An image narrows the spacing of its own best matches, which a new image
        cannot, so it would score higher than its like. Past the list, its last entry stands in."""
        apart, others = (nearest.pick(one) for one in self)
        apart = torch.where(is_barred[others], apart[..., -1:], apart)
        return apart.sort(dim=-1).values[..., :_COUNTED].mean(dim=-1)
