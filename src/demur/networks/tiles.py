"""A large image as overlapping tiles, and their patches as one grid again."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

MOST_SIDE, MOST_PIXELS = 8192, 5_000_000  # of an image in tiles: seconds of work on a CPU
_OVERLAP = 2  # patches, so that none is taken from a tile's edge, except at the image's


@dataclass(frozen=True)
class Tiles:
    """A tile of this size starts at each of `tops` and each of `lefts`. All are in pixels."""

    height: int
    width: int
    tops: tuple[int, ...]
    lefts: tuple[int, ...]

    @classmethod
    def covering(cls, size: tuple[int, int], most_side: int, patch_side: int) -> "Tiles":
        """The fewest tiles, and then the smallest. They start on the image's grid of patches, so a
        rim of less than a patch is in none, as when a backbone sees an image whole."""

        def along(pixels: int) -> tuple[int, tuple[int, ...]]:
            length, most = max(1, pixels // patch_side), max(most_side // patch_side, 2 * _OVERLAP)
            count = max(1, math.ceil((length - _OVERLAP) / (most - _OVERLAP)))
            side = math.ceil((length - _OVERLAP) / count) + _OVERLAP
            starts = (index * (length - side) // max(1, count - 1) for index in range(count))
            return min(pixels, side * patch_side), tuple(start * patch_side for start in starts)

        (height, tops), (width, lefts) = map(along, size)
        return cls(height, width, tops, lefts)

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def lie_in(self, size: tuple[int, int]) -> bool:
        """Whether they are in order, and no place lies in more than three each way."""
        return all(
            starts[0] == 0 < side <= length - starts[-1]
            and all(0 < gap <= side for gap in np.diff(starts))
            and len(starts) * side <= 3 * length
            for starts, side, length in zip((self.tops, self.lefts), self.size, size, strict=True)
        )

    def cut(self, images: Tensor) -> Tensor:
        """From (N, channels, height, width) to (N x tiles, channels, height, width)."""
        bands = torch.stack([images[:, :, top : top + self.height] for top in self.tops], dim=1)
        tiles = torch.stack([bands[..., left : left + self.width] for left in self.lefts], dim=2)
        return tiles.flatten(0, 2)

    def joined(self, patches: Tensor) -> Tensor:
        """From (N x tiles, rows, columns, features) to (N, rows, columns, features) of the whole.
        Where two tiles overlap, each gives the half that is nearer its own middle."""
        rows, columns = patches.shape[1:3]
        down, row = _owners(self.tops, self.height, rows)
        across, column = _owners(self.lefts, self.width, columns)
        tile = down[:, None] * len(self.lefts) + across
        places = torch.from_numpy((tile * rows + row[:, None]) * columns + column)
        flat = patches.reshape(-1, len(self) * rows * columns, patches.shape[3])
        return flat.index_select(1, places.flatten().to(flat.device)).unflatten(1, places.shape)


def in_context(patches: Tensor, of_whole: Tensor) -> Tensor:
    """Each patch plus that of the shrunk image at its place, since no tile shows a fault that is
    larger than itself. Both are unit vectors of (N, rows, columns, features)."""
    for axis in (1, 2):
        fine, coarse = patches.shape[axis], of_whole.shape[axis]
        places = (2 * torch.arange(fine, device=patches.device) + 1) * coarse // (2 * fine)
        of_whole = of_whole.index_select(axis, places)
    return normalize(patches + of_whole, dim=3)


def _owners(starts: tuple[int, ...], side: int, patches: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis of the whole: each patch's tile, and its place in that tile."""
    firsts = [round(start * patches / side) for start in starts]
    seams = [(first + patches + following) // 2 for first, following in itertools.pairwise(firsts)]
    places = np.arange(firsts[-1] + patches)
    owners = np.searchsorted(seams, places, side="right")
    return owners, places - np.array(firsts)[owners]
