"""A bounded bank of known images' patches, and how those images score against it."""

from collections.abc import Callable, Iterator, Sequence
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
from demur.model.reference import sketch
from demur.model.seen import short_keys
from demur.model.training_features import TrainingFeatures
from demur.networks.network import Network
from demur.scores.detector import TestViews
from demur.scores.patches import NEIGHBOURS, WORST_SHARE, PatchDistance, described, excess

_MOST_PATCHES, _MOST_NUMBERS = 20_000, 8_000_000  # in the bank
_ROWS_AT_ONCE = 1024
_SPACING_NEIGHBOURS = 10
_KEPT_SHARE, _LEAST_KEPT = 3 * WORST_SHARE, 8  # with some to spare, as another bank ranks them anew
_USUAL_RANK, _COPIED = 12, 0.7  # a near copy is within this share of that neighbour's distance


class PatchCache(FeatureCache):
    """Keeps each image's patches, in 8 bits. Their lengths are all 1, so no scale is kept."""

    def columns(self, pixels: np.ndarray, view: View) -> dict[str, np.ndarray]:
        patches = runner.run([self.network], torch.from_numpy(pixels), PatchDistance.needs).patches
        return {"patches": _in_eight_bits(patches).cpu().numpy()}


class Scored(NamedTuple):
    distances: Tensor  # (N, rows, columns)
    descriptions: Tensor  # (N, features)
    worst: Tensor  # (N, patches, features) in 8 bits: enough to score it against another bank
    copies: Tensor  # (N, _USUAL_RANK) keys of its near copies in the bank, or -1

    def vectors(self) -> dict[str, np.ndarray]:
        """What a model keeps, to be taught."""
        worst, copies = self.worst.cpu().numpy(), self.copies.cpu().numpy()
        return {"worst": worst, "copies": copies, "description": sketch(self.descriptions)}


# From an image's row and its patches' likeness to the bank: which of the bank's patches it must
# not see, and the keys of its near copies.
Barring = Callable[[int, Tensor], tuple[Tensor, np.ndarray]]


def shares_of(memory: FeatureMemory, images: DecodedImages, count: int) -> list[Tensor]:
    """A random share of each image's patches, for a bank of `count` images. A smaller share is the
    start of a larger one."""
    each = _share_size(memory, count)
    return [
        patches[np.random.default_rng(int(key, 16)).permutation(len(patches))[:each]].half()
        for key, patches in zip(images.keys, _patches(memory, images), strict=True)
    ]


def scored_against(
    detector: PatchDistance,
    memory: FeatureMemory,
    images: DecodedImages,
    barring: Barring | None = None,
) -> Scored:
    bank, grid = detector.bank.float(), memory.cache.dtype["patches"].shape
    kept = min(max(_LEAST_KEPT, round(_KEPT_SHARE * grid[0] * grid[1])), grid[0] * grid[1])

    def each() -> Iterator[Scored]:
        with progress("Scoring patches", len(images)) as advance:
            for row, patches in enumerate(_patches(memory, images)):
                likeness, copies = patches @ bank.T, np.full((1, _USUAL_RANK), -1)
                if barring is not None:
                    is_barred, keys = barring(row, likeness)
                    likeness.masked_fill_(is_barred, -1)
                    copies[0, : len(keys)] = keys
                distances = excess(likeness, detector.spacing).view(1, *grid[:2])
                worst = _in_eight_bits(patches[distances.flatten().topk(kept).indices])[None]
                description = described(patches.view(1, *grid), distances)
                yield Scored(distances, description, worst, torch.from_numpy(copies))
                advance(1)

    return Scored(*joined(each(), len(images)))


class PatchBank:
    """An equal share of the patches of each of the images with these short `keys`."""

    def __init__(
        self, memory: FeatureMemory, shares: Sequence[Tensor], keys: np.ndarray, views: TestViews
    ) -> None:
        self.memory, self.keys = memory, keys
        self.each = min(_share_size(memory, len(shares)), *map(len, shares))
        self.bank = torch.cat([share[: self.each] for share in shares]).float()
        self.detector = PatchDistance.of(self.bank, self._spacing(), views)

    @classmethod
    def of(cls, memory: FeatureMemory, images: DecodedImages, views: TestViews) -> "PatchBank":
        return cls(memory, shares_of(memory, images, len(images)), short_keys(images.keys), views)

    def score(self, images: DecodedImages) -> Scored:
        """The bank's own images are scored without their own patches and their near copies'."""
        keys, unit = short_keys(images.keys), units(images)

        def barring(row: int, likeness: Tensor) -> tuple[Tensor, np.ndarray]:
            is_own = np.isin(self.keys, keys[unit == unit[row]])
            is_copy = self._copies(is_own, likeness)
            return self._patches_of(is_own | is_copy), self.keys[is_copy]

        is_own = np.isin(keys, self.keys).all()
        return scored_against(self.detector, self.memory, images, barring if is_own else None)

    def score_kept(self, table: TrainingFeatures, count: int, usual: float) -> Tensor:
        """The distances of the table's first `count` images, from their worst patches alone. Those
        stand first, and all other places are `usual`."""
        grid, copies = self.memory.cache.dtype["patches"].shape[:2], table.vectors["copies"]
        distances = self.bank.new_full((count, grid[0] * grid[1]), usual)
        for row, worst in enumerate(table.vectors["worst"][:count]):
            likeness = normalize(self.bank.new_tensor(worst)) @ self.bank.T
            is_tied = (table.groups == table.groups[row]) | (copies == table.keys[row]).any(axis=1)
            is_barred = np.isin(self.keys, np.append(table.keys[is_tied], copies[row]))
            likeness.masked_fill_(self._patches_of(is_barred), -1)
            distances[row, : len(worst)] = excess(likeness, self.detector.spacing)
        return distances.unflatten(1, grid)

    def _patches_of(self, is_chosen: np.ndarray) -> Tensor:
        return torch.from_numpy(is_chosen).to(self.bank.device).repeat_interleave(self.each)

    def _copies(self, is_own: np.ndarray, likeness: Tensor) -> np.ndarray:
        """Another exposure of one part looks different as a whole, but this image then holds a
        close match for each of its patches."""
        apart = (1 - likeness.amax(dim=0)).view(-1, self.each).mean(dim=1).cpu().numpy()
        others = np.sort(apart[~is_own])
        if len(others) * self.each < NEIGHBOURS:
            raise DemurError("The images are nearly all copies of one, or in one group.")
        usual = max(0, others[min(_USUAL_RANK, len(others) // 4)])
        return ~is_own & (apart.clip(min=0) < _COPIED * usual)

    def _spacing(self) -> Tensor:
        """How far each patch is from the nearest ones of other images."""
        owners = torch.arange(len(self.bank), device=self.bank.device) // self.each
        count = min(_SPACING_NEIGHBOURS, max(1, len(self.bank) - self.each))

        def of(rows: Tensor, own: Tensor) -> list[Tensor]:
            likeness = (rows @ self.bank.T).masked_fill_(own[:, None] == owners, -1)
            return [1 - likeness.topk(count, dim=1).values.mean(dim=1)]

        pieces = map(of, self.bank.split(_ROWS_AT_ONCE), owners.split(_ROWS_AT_ONCE))
        return joined(pieces, len(self.bank))[0]


def _share_size(memory: FeatureMemory, images: int) -> int:
    rows, columns, features = memory.cache.dtype["patches"].shape
    return max(1, min(min(_MOST_PATCHES, _MOST_NUMBERS // features) // images, rows * columns))


def _patches(memory: FeatureMemory, images: DecodedImages) -> Iterator[Tensor]:
    for packed in memory.records(images):
        patches = torch.tensor(packed["patches"], device=memory.cache.network.mean.device)
        yield normalize(patches.flatten(0, -2).float())


def _in_eight_bits(patches: Tensor) -> Tensor:
    scaled = patches * (127 / patches.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12))
    return scaled.nan_to_num().round().to(torch.int8)


def blocks_for_patches(network: Network) -> tuple[int, ...]:
    """Three quarters of the way up a transformer: later blocks know classes more than places."""
    return (max(1, round(len(network.stages()) * 3 / 4) - 1),)
