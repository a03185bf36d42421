"""A bounded bank of known images' patches, and how those images score against it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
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
from demur.fitting import patch_votes
from demur.fitting.features import FeatureMemory
from demur.fitting.kept_features import table_of
from demur.fitting.patch_spacing import Spacing
from demur.fitting.patch_variation import MOST_COPIES, Variation, copies_among
from demur.model.reference import sketch
from demur.model.seen import short_keys
from demur.model.training_features import TrainingFeatures
from demur.networks.network import Network
from demur.scores.detector import TestViews
from demur.scores.patch_search import in_eight_bits
from demur.scores.patches import PatchDistance, whitened

_MOST_PATCHES, _MOST_NUMBERS = 20_000, 16_000_000  # in the bank
# docs/results.md says how these were chosen.
_HEIGHTS = 1 / 2, 5 / 6
_SETTINGS = {"least": 0, "contrast_power": 1 / 4, "block_power": 2}
_WORST_IN_TILES = 2  # patches that make the score; a share of so many would dilute a small fault
_WATCHED = 512  # patches; it changes the time alone
_KEPT_TIMES, _LEAST_KEPT = 3, 8  # of the worst; some to spare, as another bank ranks them anew


class PatchCache(FeatureCache):
    """Keeps each image's patches, in 8 bits, and their contrast."""

    def columns(self, pixels: np.ndarray, view: View) -> dict[str, np.ndarray]:
        outputs = runner.run([self.network], torch.from_numpy(pixels), PatchDistance.needs)
        columns = {"patches": in_eight_bits(outputs.patches), "contrast": outputs.contrast}
        return {name: one.cpu().numpy() for name, one in columns.items()}


class Scored(NamedTuple):
    distances: Tensor  # (N, rows, columns)
    descriptions: Tensor  # (N, features)
    worst: Tensor  # (N, patches, features) in 8 bits: enough to score it against another bank
    contrast: Tensor  # (N, patches), of those
    copies: Tensor  # (N, MOST_COPIES) keys of its near copies in the bank, or -1

    def vectors(self) -> dict[str, np.ndarray]:
        """What a model keeps, to be taught."""
        kept = {"worst": self.worst, "contrast": self.contrast, "copies": self.copies}
        arrays = {name: one.cpu().numpy() for name, one in kept.items()}
        return arrays | {"description": sketch(self.descriptions)}


class _Patches(NamedTuple):
    features: Tensor  # (patches, features), of length 1
    contrast: Tensor  # (patches,)


class _Found(NamedTuple):
    plain: Tensor  # each patch's distance, before votes and spacing excuse any of it
    distances: Tensor
    matches: Tensor  # (images, patches): the likeness of the best match for each of the bank's


def shares_of(memory: FeatureMemory, images: DecodedImages, count: int) -> list[Tensor]:
    """A share of each image's patches, for a bank of `count` images. A smaller share is the start
    of a larger one."""
    each = _share_size(memory, count)
    return [
        patches[spread_patches(patches, each, seed=int(key, 16))].half()
        for key, (patches, _) in zip(images.keys, _patches(memory, images), strict=True)
    ]


def spread_patches(patches: Tensor, count: int, seed: int) -> list[int]:
    """By turns a random one, and the one least like all taken so far. Chance alone would miss most
    of a speck or a mark, and then a good image's own would look like a fault."""
    taken, likeness = list[int](), patches.new_full((len(patches),), -torch.inf)
    shuffled = iter(np.random.default_rng(seed).permutation(len(patches)).tolist())
    while len(taken) < count:
        # Likeness only rises, so the others can wait until the lowest have all passed this bound.
        lowest, rows = likeness.topk(min(_WATCHED, len(patches)), largest=False)
        watched, bound, start = patches[rows], lowest[-1], len(taken)
        while len(taken) < count and lowest.min() <= bound:
            if len(taken) % 2:
                taken.append(int(rows[lowest.argmin()]))
            else:
                taken.append(next(row for row in shuffled if likeness[row] < torch.inf))
            lowest = lowest.maximum(watched @ patches[taken[-1]])
            likeness[taken[-1]] = lowest[rows == taken[-1]] = torch.inf
        likeness = likeness.maximum((patches @ patches[taken[start:]].T).amax(dim=1))
    return taken


def new_detector(memory: FeatureMemory, views: TestViews) -> PatchDistance:
    """Still without a bank."""
    worst = None if memory.cache.network.spec.tiles is None else _WORST_IN_TILES
    return PatchDistance(views, patch_votes.COUNTED, worst, patch_votes.VOID, **_SETTINGS)


def detector_to_time(memory: FeatureMemory, images: int) -> PatchDistance:
    """With a random bank, as large as so many images would fill."""
    network = memory.cache.network
    shape = images * _share_size(memory, images), memory.cache.dtype["patches"].shape[2]
    bank = _by_block(memory, torch.randn(shape, device=network.mean.device)).half()
    detector = new_detector(memory, TestViews.of(network.spec.size))
    metric = torch.ones_like(bank[:, 0]).diag_embed()
    spacing, votes = bank[:, :, 0].float(), bank.new_full((images,), patch_votes.USUAL)
    detector.restore({"metric": metric, "bank": bank, "spacing": spacing, "votes": votes})
    return detector


class PatchBank:
    """A detector's bank: an equal share of the patches of each image with these short `keys`.
    It needs `spacing` and each block's `variations` only to score those images. With
    `near_copies`, none of them is compared with its copies."""

    def __init__(
        self,
        memory: FeatureMemory,
        keys: np.ndarray,
        detector: PatchDistance,
        near_copies: bool,
        variations: Sequence[Variation] = (),
        spacing: Spacing | None = None,
    ) -> None:
        self.memory, self.keys, self.detector = memory, keys, detector
        self.near_copies, self.variations, self.spacing = near_copies, variations, spacing
        self.grid = memory.cache.dtype["patches"].shape[:2]
        self.device = detector.bank.device
        self._without_fold: dict[int, PatchDistance] = {}

    @classmethod
    def filled(
        cls,
        memory: FeatureMemory,
        shares: Sequence[Tensor],
        table: TrainingFeatures,
        empty: PatchDistance,
        near_copies: bool,
    ) -> "PatchBank":
        each = min(_share_size(memory, len(shares)), *map(len, shares))
        plain = torch.cat([share[:each] for share in shares]).float()
        variations = [Variation(one, table.groups, near_copies) for one in _by_block(memory, plain)]
        metric = torch.stack([one.metric() for one in variations]).half()
        bank = whitened(plain, metric)
        spacing = Spacing.of(bank.unflatten(1, (-1, each)))
        empty.restore({"metric": metric, "bank": bank.half(), "spacing": spacing.whole()})
        worst = empty.worst_count(math.prod(memory.cache.dtype["patches"].shape[:2]))
        apart = empty.over_blocks(spacing.apart).flatten(0, 1)
        empty.restore({"votes": patch_votes.of_images(apart, worst, table.rounds)})
        return cls(memory, table.keys, empty, near_copies, variations, spacing)

    @classmethod
    def of(
        cls, memory: FeatureMemory, images: DecodedImages, views: TestViews, near_copies: bool
    ) -> "PatchBank":
        detector, shares = new_detector(memory, views), shares_of(memory, images, len(images))
        table = table_of(images, images.labels, {})
        return cls.filled(memory, shares, table, detector, near_copies)

    def score(self, images: DecodedImages) -> Scored:
        """The bank's own images are scored without their own group's patches."""
        return self._scored(_patches(self.memory, images), images, np.arange(len(images)))

    def score_versions(
        self, versions: DecodedImages, images: DecodedImages, rows: np.ndarray
    ) -> Scored:
        """Altered versions of the images at `rows`, each scored as its original is."""
        passing = FeatureMemory(PatchCache(self.memory.cache.network, on_disk=False))
        return self._scored(_patches(passing, versions), images, rows)

    def score_kept(
        self, table: TrainingFeatures, count: int, usual: float, votes: Tensor
    ) -> Tensor:
        """The distances of the table's first `count` images, from their worst patches alone. Those
        stand first, and all other places are `usual`. Images without `votes` are passed over."""
        distances = torch.full((count, *self.grid), usual, device=self.device)
        worst, contrast, copies = (table.vectors[name] for name in ("worst", "contrast", "copies"))
        is_voteless = (votes == 0).cpu().numpy()
        for row in range(count):
            is_tied = (table.groups == table.groups[row]) | (copies == table.keys[row]).any(axis=1)
            is_barred = np.isin(self.keys, np.append(table.keys[is_tied], copies[row]))
            own = _unpacked(worst[row], contrast[row], self.device)
            found = self._search(own, table.keys[row], is_barred | is_voteless, votes).distances
            distances[row].view(-1)[: len(found)] = found
        return distances

    def _scored(
        self, patches: Iterator[_Patches], images: DecodedImages, rows: np.ndarray
    ) -> Scored:
        keys, unit, places = short_keys(images.keys), units(images), math.prod(self.grid)
        kept = min(max(_LEAST_KEPT, _KEPT_TIMES * self.detector.worst_count(places)), places)
        are_in_bank, votes = np.isin(keys, self.keys).all(), self.detector.votes

        def each() -> Iterator[Scored]:
            with progress("Scoring patches", len(rows)) as advance:
                for row, own in zip(rows, patches, strict=True):
                    is_own = is_copy = np.zeros(len(self.keys), bool)
                    if are_in_bank:
                        is_own = self._own(keys[unit == unit[row]])
                    plain, distances, matches = self._search(own, keys[row], is_own, votes)
                    if are_in_bank and self.near_copies:
                        is_copy = copies_among(matches, is_own)
                    if is_copy.any():
                        plain, distances, _ = self._search(own, keys[row], is_own | is_copy, votes)
                    copies = np.full((1, MOST_COPIES), -1)
                    copies[0, : is_copy.sum()] = self.keys[is_copy]
                    # The last third are the farthest, whatever spacing excuses them in this bank.
                    plain[distances.topk(-(-2 * kept // 3)).indices] = torch.inf
                    worst = plain.topk(kept).indices[None]
                    distances = distances.view(1, *self.grid)
                    yield Scored(
                        distances,
                        self.detector.described(own.features.view(1, *self.grid, -1), distances),
                        in_eight_bits(own.features[worst]),
                        own.contrast[worst],
                        torch.from_numpy(copies),
                    )
                    advance(1)

        return Scored(*joined(each(), len(rows)))

    def _own(self, keys: np.ndarray) -> np.ndarray:
        is_own, votes = np.isin(self.keys, keys), self.detector.votes.cpu().numpy()
        if votes[~is_own].sum() < self.detector.void + self.detector.neighbours:
            raise DemurError("The images are nearly all copies of one, or in one group.")
        return is_own

    @cached_property
    def _plain(self) -> Tensor:
        return self.detector.plain_bank()

    def _unshaped_by(self, key: int) -> PatchDistance:
        """The detector, under a metric in which this image had no part."""
        if not self.variations or key not in self.keys:
            return self.detector
        fold = self.variations[0].fold_of_image[self.keys == key][0]
        if fold not in self._without_fold:
            metric = torch.stack([one.metric(without_fold=fold) for one in self.variations])
            views = TestViews.of(self.memory.cache.network.spec.size)
            other = self._without_fold[fold] = PatchDistance(views, **self.detector.settings)
            changed = {"metric": metric, "bank": whitened(self._plain, metric).half()}
            other.restore(self.detector.state_dict() | changed)
        return self._without_fold[fold]

    def _search(self, patches: _Patches, key: int, is_barred: np.ndarray, votes: Tensor) -> _Found:
        """Among the bank's images that are not barred."""
        detector = self._unshaped_by(key)
        mask = torch.from_numpy(is_barred).to(self.device)
        plain, distances, matches = [], [], []
        for piece in detector.nearest(patches.features[None], mask.nonzero()[:, 0]):
            plain.append(1 - piece.cosines.mean(dim=-1))
            spacing = self.spacing.without(mask, piece) if self.spacing else None
            distances.append(detector.distances_to(piece, votes, spacing))
            matches.append(piece.matches())
        return _Found(
            detector.combined(torch.cat(plain, dim=2)[:, 0], patches.contrast),
            detector.combined(torch.cat(distances, dim=2)[:, 0], patches.contrast),
            detector.over_blocks(torch.cat(matches, dim=1).amax(dim=1)),
        )


def _by_block(memory: FeatureMemory, patches: Tensor) -> Tensor:
    """Unit vectors of (blocks, patches, features)."""
    blocks = len(memory.cache.network.spec.patch_blocks) or 1
    return normalize(torch.stack(patches.chunk(blocks, dim=1)), dim=2)


def _share_size(memory: FeatureMemory, images: int) -> int:
    rows, columns, features = memory.cache.dtype["patches"].shape
    return max(1, min(min(_MOST_PATCHES, _MOST_NUMBERS // features) // images, rows * columns))


def _patches(memory: FeatureMemory, images: DecodedImages) -> Iterator[_Patches]:
    for packed in memory.records(images):
        yield _unpacked(packed["patches"], packed["contrast"], memory.cache.network.mean.device)


def _unpacked(patches: np.ndarray, contrast: np.ndarray, device: torch.device) -> _Patches:
    features = torch.tensor(patches, device=device).flatten(0, -2).float()
    return _Patches(normalize(features), torch.tensor(contrast, device=device).flatten())


def blocks_for_patches(network: Network) -> tuple[int, ...]:
    """A block that knows textures, and one that knows shapes. The last know classes, not places."""
    blocks = {max(1, round(len(network.stages()) * height) - 1) for height in _HEIGHTS}
    return tuple(sorted(blocks))
