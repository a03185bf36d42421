"""A bounded bank of known images' patches, and how those images score against it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import View
from demur.base.concat import joined
from demur.base.errors import DemurError
from demur.base.progress import progress
from demur.calibration.splits import units
from demur.datasets.store import DecodedImages
from demur.features import runner
from demur.features.cache import FeatureCache
from demur.fitting.features import FeatureMemory
from demur.networks.network import Network
from demur.scores.detector import TestViews
from demur.scores.patches import NEIGHBOURS, PatchDistance, described, excess

_MOST_PATCHES, _MOST_NUMBERS = 20_000, 8_000_000  # in the bank
_ROWS_AT_ONCE = 1024
_SPACING_NEIGHBOURS = 10
_USUAL_RANK, _COPIED = 12, 0.7  # a near copy is within this share of that neighbour's distance


class PatchCache(FeatureCache):
    """Keeps each image's patches, in 8 bits. Their lengths are all 1, so no scale is kept."""

    def columns(self, pixels: np.ndarray, view: View) -> dict[str, np.ndarray]:
        patches = runner.run([self.network], torch.from_numpy(pixels), PatchDistance.needs).patches
        scaled = patches * (127 / patches.abs().amax(dim=3, keepdim=True).clamp(min=1e-12))
        return {"patches": scaled.nan_to_num().round().to(torch.int8).cpu().numpy()}


class Scored(NamedTuple):
    distances: Tensor  # (N, rows, columns)
    descriptions: Tensor  # (N, features)


class PatchBank:
    """An equal random share of each image's patches."""

    def __init__(self, memory: FeatureMemory, images: DecodedImages, views: TestViews) -> None:
        self.memory, self.images, self.grid = memory, images, memory.cache.dtype["patches"].shape
        most = min(_MOST_PATCHES, _MOST_NUMBERS // self.grid[2])
        self.each = max(1, min(most // len(images), self.grid[0] * self.grid[1]))
        chosen = (
            [patches[np.random.default_rng(int(key, 16)).permutation(len(patches))[: self.each]]]
            for key, patches in zip(images.keys, self._patches(images), strict=True)
        )
        self.bank = joined(chosen, self.each * len(images))[0].half().float()
        self.spacing = self._spacing()
        self.detector = PatchDistance.of(self.bank, self.spacing, views)

    def score(self, images: DecodedImages) -> Scored:
        """The bank's own images are scored without their own patches and their near copies'."""
        return Scored(*joined(self._score_each(images), len(images)))

    def _score_each(self, images: DecodedImages) -> Iterator[Scored]:
        unit = torch.from_numpy(units(images)).to(self.bank.device)
        with progress("Scoring patches", len(images)) as advance:
            for row, patches in enumerate(self._patches(images)):
                likeness = patches @ self.bank.T
                if images is self.images:
                    is_barred = self._with_copies(unit == unit[row], likeness)
                    likeness.masked_fill_(is_barred.repeat_interleave(self.each), -1)
                distances = excess(likeness, self.spacing).view(1, *self.grid[:2])
                yield Scored(distances, described(patches.view(1, *self.grid), distances))
                advance(1)

    def _with_copies(self, is_own: Tensor, likeness: Tensor) -> Tensor:
        """Another exposure of one part looks different as a whole, but this image then holds a
        close match for each of its patches."""
        apart = (1 - likeness.amax(dim=0)).view(-1, self.each).mean(dim=1)
        others = apart[~is_own].sort().values
        if len(others) * self.each < NEIGHBOURS:
            raise DemurError("The images are nearly all copies of one, or in one group.")
        usual = others[min(_USUAL_RANK, len(others) // 4)]
        return is_own | (apart < _COPIED * usual)

    def _spacing(self) -> Tensor:
        """How far each patch is from the nearest ones of other images."""
        owners = torch.arange(len(self.bank), device=self.bank.device) // self.each
        count = min(_SPACING_NEIGHBOURS, max(1, len(self.bank) - self.each))

        def of(rows: Tensor, own: Tensor) -> list[Tensor]:
            likeness = (rows @ self.bank.T).masked_fill_(own[:, None] == owners, -1)
            return [1 - likeness.topk(count, dim=1).values.mean(dim=1)]

        pieces = map(of, self.bank.split(_ROWS_AT_ONCE), owners.split(_ROWS_AT_ONCE))
        return joined(pieces, len(self.bank))[0]

    def _patches(self, images: DecodedImages) -> Iterator[Tensor]:
        for packed in self.memory.records(images):
            patches = torch.tensor(packed["patches"], device=self.memory.cache.network.mean.device)
            yield normalize(patches.view(-1, self.grid[2]).float())


def blocks_for_patches(network: Network) -> tuple[int, ...]:
    """Three quarters of the way up a transformer: later blocks know classes more than places."""
    return (max(1, round(len(network.stages()) * 3 / 4) - 1),)
