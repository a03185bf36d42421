"""PuzzleShuffle with Adaptive Label Smoothing (Kanebako and Tsukamoto)."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from demur.augment.batching import chance, constant, one_hot, one_of
from demur.augment.similarity import ssim
from demur.base.errors import DemurError, unknown_name

Similarity = Callable[[Tensor, Tensor], Tensor]
LABEL_KINDS = ("adaptive", "one-hot", "uniform", "ssim")


class PuzzleShuffle(nn.Module):
    """Cut images into tiles, turn, flip and permute those, and smooth the labels to match.

        images, soft_labels = PuzzleShuffle(num_classes)(images, labels)

    Images are NCHW, of any size, type and range; labels are class indices or soft labels. With
    d tiles along the shorter side S, the true class keeps s = 1 - (1 - 1/C)(d - 1)/(S - 1).

    Args:
        p: the chance that an image is shuffled.
        grids: the values of d to draw from; by default `grids_for(S)`.
        label: one of LABEL_KINDS, or a function of (original, shuffled) that gives s.
    """

    def __init__(
        self,
        num_classes: int,
        p: float = 0.5,
        grids: Sequence[int] | None = None,
        label: str | Similarity = "adaptive",
        turns: bool = True,
        flips: bool = True,
    ) -> None:
        super().__init__()
        if num_classes < 2 or not 0 <= p <= 1:
            raise DemurError("PuzzleShuffle needs at least 2 classes and p between 0 and 1.")
        if isinstance(label, str) and label not in LABEL_KINDS:
            raise unknown_name("label kind", label, LABEL_KINDS)
        self.num_classes, self.p, self.grids = num_classes, p, grids
        self.label, self.turns, self.flips = label, turns, flips

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        self._check(images, labels)
        side = min(images.shape[2:])
        grids = tuple(self.grids or grids_for(side))
        shuffles = [partial(self._shuffle, grid=grid) for grid in grids]
        shuffled, which = one_of(images, shuffles)
        grid = constant(tuple(side // (side // d) for d in grids), images.device)[which]
        chosen = chance(images, self.p) & (grid > 1).view(-1, 1, 1, 1)
        shuffled = torch.where(chosen, shuffled, images)
        kept = torch.where(chosen.flatten(), self._kept(images, shuffled, grid, side), 1.0)
        soft = smooth(one_hot(labels.to(images.device), self.num_classes), kept[:, None])
        return shuffled, soft

    def _check(self, images: Tensor, labels: Tensor) -> None:
        if images.ndim != 4 or labels.shape not in (
            (len(images),),
            (len(images), self.num_classes),
        ):
            raise DemurError(
                f"PuzzleShuffle takes NCHW images and labels of shape (N,) or "
                f"(N, {self.num_classes}), not {tuple(images.shape)} and {tuple(labels.shape)}."
            )
        if self.grids and not all(1 <= grid <= min(images.shape[2:]) for grid in self.grids):
            raise DemurError(f"A puzzle grid must lie between 1 and {min(images.shape[2:])}.")
        # Reading labels back from a GPU would stall it.
        checkable = labels.ndim == 1 and labels.device.type == "cpu"
        if checkable and ((labels < 0) | (labels >= self.num_classes)).any():
            raise DemurError(f"Labels must lie between 0 and {self.num_classes - 1}.")

    def _kept(self, images: Tensor, shuffled: Tensor, grid: Tensor, side: int) -> Tensor:
        least = 1 / self.num_classes
        if self.label == "adaptive":
            return 1 - (1 - least) * (grid - 1) / max(side - 1, 1)
        if self.label in ("one-hot", "uniform"):
            return torch.full_like(grid, 1.0 if self.label == "one-hot" else least)
        similarity = ssim if isinstance(self.label, str) else self.label
        return similarity(images, shuffled).float().clamp(least, 1)

    def _shuffle(self, images: Tensor, grid: int) -> Tensor:
        """Square tiles cover as much as they can; a strip narrower than one stays in place."""
        if grid == 1:
            return images
        count, channels, height, width = images.shape
        tile = min(height, width) // grid
        rows, columns = height // tile, width // tile
        top, left = (height - rows * tile) // 2, (width - columns * tile) // 2
        area = ..., slice(top, top + rows * tile), slice(left, left + columns * tile)
        tiles = images[area].reshape(count, channels, rows, tile, columns, tile)
        tiles = tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels, tile, tile)
        order = torch.rand(count, rows * columns, device=images.device).argsort(dim=1)
        order = order + torch.arange(count, device=images.device)[:, None] * (rows * columns)
        tiles = tiles[order.flatten()]
        tiles = self._turn_and_flip(tiles) if tile > 1 else tiles
        tiles = tiles.view(count, rows, columns, channels, tile, tile).permute(0, 3, 1, 4, 2, 5)
        result = images.clone()
        result[area] = tiles.reshape(count, channels, rows * tile, columns * tile)
        return result

    def _turn_and_flip(self, tiles: Tensor) -> Tensor:
        if self.flips:
            tiles = torch.where(chance(tiles, 0.5), tiles.flip(3), tiles)
        if self.turns:
            tiles = torch.where(chance(tiles, 0.5), tiles.flip(2, 3), tiles)
            tiles = torch.where(chance(tiles, 0.5), tiles.transpose(2, 3).flip(2), tiles)
        return tiles


def grids_for(side: int) -> list[int]:
    """The side's divisors; where those are few, as for a prime, also about 2, 4, 8, ..."""
    grids = {grid for grid in range(1, side + 1) if side % grid == 0}
    if len(grids) < side.bit_length():
        grids |= {side // (side >> power) for power in range(side.bit_length())}
    return sorted(grids)


def smooth(labels: Tensor, kept: Tensor) -> Tensor:
    """y' = s y + (1 - s)(1 - y)/(C - 1), which also holds for labels that are already soft."""
    return kept * labels + (1 - kept) * (1 - labels) / (labels.shape[1] - 1)
