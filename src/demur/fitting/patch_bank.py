"""A bounded bank of known images' patches, and how those images score against it."""

import math
from collections.abc import Iterator, Sequence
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
from demur.scores.patches import PatchDistance, cosines

_MOST_PATCHES, _MOST_NUMBERS = 20_000, 16_000_000  # in the bank
# Chosen by the mean of the development sets that docs/results.md names.
_NEIGHBOURS, _EXCUSED_SHARE, _HEIGHTS, _LONELIEST = 5, 2 / 3, (1 / 3, 3 / 4), 0.005
_WORST_IN_TILES = 2  # patches that make the score; a share of so many would dilute a small fault
_ROWS_AT_ONCE = 1024
_SPACING_NEIGHBOURS = 10
_KEPT_TIMES, _LEAST_KEPT = 3, 8  # of the worst; some to spare, as another bank ranks them anew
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


def shares_of(memory: FeatureMemory, images: DecodedImages, count: int) -> list[Tensor]:
    """A share of each image's patches, for a bank of `count` images. A smaller share is the start
    of a larger one."""
    each = _share_size(memory, count)
    return [
        patches[spread_patches(patches, each, seed=int(key, 16))].half()
        for key, patches in zip(images.keys, _patches(memory, images), strict=True)
    ]


def spread_patches(patches: Tensor, count: int, seed: int) -> list[int]:
    """By turns a random one, and the one least like all taken so far. Chance alone would miss most
    of a speck or a mark, and then a good image's own would look like a fault."""
    taken, likeness = list[int](), patches.new_full((len(patches),), -torch.inf)
    shuffled = iter(np.random.default_rng(seed).permutation(len(patches)).tolist())
    for turn in range(count):
        if turn % 2:
            taken.append(int(likeness.argmin()))
        else:
            taken.append(next(row for row in shuffled if likeness[row] < torch.inf))
        likeness = likeness.maximum(patches @ patches[taken[-1]])
        likeness[taken[-1]] = torch.inf
    return taken


def without_loneliest(spacing: Tensor) -> Tensor:
    """The bank's rows, from their (images, patches) spacing. The loneliest may be a stray's fault,
    and would vouch for its like, so each gives its place to its image's most usual patch."""
    rows = torch.arange(spacing.numel(), device=spacing.device).view_as(spacing)
    most_usual = rows.gather(1, spacing.argmin(dim=1, keepdim=True))
    return rows.where(spacing <= spacing.quantile(1 - _LONELIEST), most_usual).flatten()


def new_detector(memory: FeatureMemory, views: TestViews) -> PatchDistance:
    """Still without a bank."""
    worst = None if memory.cache.network.spec.tiles is None else _WORST_IN_TILES
    return PatchDistance(views, _NEIGHBOURS, worst)


def detector_to_time(network: Network, images: int) -> PatchDistance:
    """With a random bank, as large as so many images would fill."""
    memory = FeatureMemory(PatchCache(network, on_disk=False))
    shape = images * _share_size(memory, images), memory.cache.dtype["patches"].shape[2]
    bank = normalize(torch.randn(shape, device=network.mean.device))
    detector = new_detector(memory, TestViews.of(network.spec.size))
    detector.restore({"bank": bank.half(), "spacing": bank.new_zeros(len(bank))})
    return detector


class PatchBank:
    """A detector's bank: an equal share of the patches of each image with these short `keys`."""

    def __init__(self, memory: FeatureMemory, keys: np.ndarray, detector: PatchDistance) -> None:
        self.memory, self.keys, self.detector = memory, keys, detector
        self.grid = memory.cache.dtype["patches"].shape[:2]
        self.bank, self.each = detector.bank.float(), len(detector.bank) // len(keys)

    @classmethod
    def filled(
        cls, memory: FeatureMemory, shares: Sequence[Tensor], keys: np.ndarray, empty: PatchDistance
    ) -> "PatchBank":
        each = min(_share_size(memory, len(shares)), *map(len, shares))
        empty.restore({"bank": torch.cat([share[:each] for share in shares])})
        bank = cls(memory, keys, empty)
        empty.restore({"spacing": bank._spacing()})
        return bank

    @classmethod
    def of(cls, memory: FeatureMemory, images: DecodedImages, views: TestViews) -> "PatchBank":
        shares, keys = shares_of(memory, images, len(images)), short_keys(images.keys)
        detector = cls.filled(memory, shares, keys, new_detector(memory, views)).detector
        rows = without_loneliest(detector.spacing.view(len(keys), -1))
        detector.restore({"bank": detector.bank[rows], "spacing": detector.spacing[rows]})
        return cls(memory, keys, detector)

    def score(self, images: DecodedImages, near_copies: bool) -> Scored:
        """The bank's own images are scored without their own patches; with `near_copies`, also
        without those of their copies."""
        rows = np.arange(len(images))
        return self._scored(_patches(self.memory, images), images, rows, near_copies)

    def score_versions(
        self, versions: DecodedImages, images: DecodedImages, rows: np.ndarray, near_copies: bool
    ) -> Scored:
        """Altered versions of the images at `rows`, each scored as its original is."""
        passing = FeatureMemory(PatchCache(self.memory.cache.network, on_disk=False))
        return self._scored(_patches(passing, versions), images, rows, near_copies)

    def score_kept(
        self, table: TrainingFeatures, count: int, usual: float, without: Sequence[int] = ()
    ) -> Tensor:
        """The distances of the table's first `count` images, from their worst patches alone. Those
        stand first, and all other places are `usual`. The rows `without` vouch for none."""
        distances, copies = self.bank.new_full((count, *self.grid), usual), table.vectors["copies"]
        for row, worst in enumerate(table.vectors["worst"][:count]):
            is_tied = (table.groups == table.groups[row]) | (copies == table.keys[row]).any(axis=1)
            is_tied[list(without)] = True
            is_barred = np.isin(self.keys, np.append(table.keys[is_tied], copies[row]))
            likeness, spacing, _ = self._nearest_of_each(normalize(self.bank.new_tensor(worst)))
            distances[row].view(-1)[: len(worst)] = self._excess(likeness, spacing, is_barred)
        return distances

    def _scored(
        self, patches: Iterator[Tensor], images: DecodedImages, rows: np.ndarray, near_copies: bool
    ) -> Scored:
        keys, unit, places = short_keys(images.keys), units(images), math.prod(self.grid)
        kept = min(max(_LEAST_KEPT, _KEPT_TIMES * self.detector.worst_count(places)), places)
        are_in_bank = np.isin(keys, self.keys).all()

        def each() -> Iterator[Scored]:
            with progress("Scoring patches", len(rows)) as advance:
                for row, own in zip(rows, patches, strict=True):
                    likeness, spacing, matches = self._nearest_of_each(own)
                    is_own = is_copy = np.zeros(len(self.keys), bool)
                    if are_in_bank:
                        is_own = np.isin(self.keys, keys[unit == unit[row]])
                        is_copy = self._copies(is_own, matches) & near_copies
                    copies = np.full((1, _USUAL_RANK), -1)
                    copies[0, : is_copy.sum()] = self.keys[is_copy]
                    distances = self._excess(likeness, spacing, is_own | is_copy)
                    # The last third are the farthest, whatever spacing excuses them in this bank.
                    plain = self._excess(likeness, 0 * spacing, is_own | is_copy)
                    plain[distances.topk(-(-2 * kept // 3)).indices] = torch.inf
                    worst = _in_eight_bits(own[plain.topk(kept).indices])[None]
                    distances = distances.view(1, *self.grid)
                    description = self.detector.described(own.view(1, *self.grid, -1), distances)
                    yield Scored(distances, description, worst, torch.from_numpy(copies))
                    advance(1)

        return Scored(*joined(each(), len(rows)))

    def _nearest_of_each(self, patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The likeness and the spacing of each patch's nearest in each of the bank's images, as
        (patches, images, neighbours); and the likeness of the best match for each of the bank's."""
        spacings, found = self.detector.spacing.view(1, -1, self.each), []
        for piece in patches.split(_ROWS_AT_ONCE):
            likeness = cosines(piece, self.bank).unflatten(1, (-1, self.each))
            nearest = likeness.topk(min(self.detector.neighbours, self.each), dim=2)
            spacing = spacings.expand_as(likeness).gather(2, nearest.indices)
            found.append((nearest.values, spacing, likeness.amax(dim=0, keepdim=True)))
        likeness, spacing, matches = map(torch.cat, zip(*found, strict=True))
        return likeness, spacing, matches.amax(dim=0)

    def _excess(self, likeness: Tensor, spacing: Tensor, is_barred: np.ndarray) -> Tensor:
        barred = torch.from_numpy(is_barred).to(likeness.device)[:, None]
        return self.detector.excess(likeness.masked_fill(barred, -1).flatten(1), spacing.flatten(1))

    def _copies(self, is_own: np.ndarray, matches: Tensor) -> np.ndarray:
        """Another exposure of one part looks different as a whole, but this image then holds a
        close match for each of its patches."""
        apart = (1 - matches).mean(dim=1).cpu().numpy()
        others = np.sort(apart[~is_own])
        if len(others) * self.each < self.detector.neighbours:
            raise DemurError("The images are nearly all copies of one, or in one group.")
        usual = max(0, others[min(_USUAL_RANK, len(others) // 4)])
        return ~is_own & (apart.clip(min=0) < _COPIED * usual)

    def _spacing(self) -> Tensor:
        """A share of how far each patch is from the nearest ones of other images. All of it would
        also excuse the faults that lie near a good image's dirt."""
        owners = torch.arange(len(self.bank), device=self.bank.device) // self.each
        count = min(_SPACING_NEIGHBOURS, max(1, len(self.bank) - self.each))

        def of(rows: Tensor, own: Tensor) -> list[Tensor]:
            likeness = cosines(rows, self.bank).masked_fill_(own[:, None] == owners, -1)
            return [_EXCUSED_SHARE * (1 - likeness.topk(count, dim=1).values.mean(dim=1))]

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
    """A block that knows textures, and one that knows shapes. The last know classes, not places."""
    blocks = {max(1, round(len(network.stages()) * height) - 1) for height in _HEIGHTS}
    return tuple(sorted(blocks))
