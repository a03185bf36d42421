"""Splits and folds that keep copies of one image, and rows of one group, together."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages

FOLDS = 5
LEAST_TUNE = 5
_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 2000
# Added to every seed. Sorting by the permutation of a seed that people use, such as 0 or 42, would
# undo their own shuffle with it, and split the images in their earlier order.
SEED_OFFSET = 0x5A3F1E


@dataclass(frozen=True)
class Split:
    fit: DecodedImages  # the network and the neighbour bank
    tune: DecodedImages  # fusion scales and temperature
    calibrate: DecodedImages  # p-values only

    @property
    def is_cross_fitted(self) -> bool:
        """The same images fit and tune, each scored by a fold that left it out."""
        return self.tune is self.fit

    @property
    def is_exact(self) -> bool:
        return self.calibrate is not self.fit

    @property
    def counted(self) -> np.ndarray:
        """The rows of `calibrate` that a promise rests on."""
        return np.arange(len(self.calibrate))


class HeldOutSplit(Split):
    """Three sets that share no image, so that the false-alarm rate is a guarantee."""


class CrossFitSplit(Split):
    """The same images fit and tune, each scored by a fold that left it out."""

    @classmethod
    def of(cls, fit: DecodedImages, validation: DecodedImages | None = None) -> "CrossFitSplit":
        return cls(fit, fit, fit if validation is None else validation)


def units(store: DecodedImages, *further: np.ndarray) -> np.ndarray:
    """A number for each image, shared by images that must stay on one side: copies, rows of one
    group, and those that share a value in any `further` array."""
    count = len(store)
    ties = [_first_with_same(values) for values in (store.keys, *further)]
    groups = store.dataset.groups
    if groups is not None:
        ties.append(np.where(groups == "", np.arange(count), _first_with_same(groups.astype(str))))
    images, partners = np.tile(np.arange(count), len(ties)), np.concatenate(ties)
    graph = coo_array((np.ones(len(images)), (images, partners)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def held_out_count(total: int, least_calibrate: int) -> int:
    usual = min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * total))
    return max(usual, least_calibrate + LEAST_TUNE)


def hold_out(store: DecodedImages, least_calibrate: int, order: str, seed: int) -> Split:
    """Hold out the same share of each class, but never the last of a class."""
    unit, labels = units(store), store.labels
    members = _members(unit)
    left = np.bincount(labels)
    wanted = held_out_count(len(store), least_calibrate)
    held: list[int] = []
    largest = 0
    for index in np.argsort(-_positions(unit, labels, order, seed), kind="stable"):
        # Enough must be left to calibrate, whichever unit goes to tune.
        if len(held) >= max(wanted, least_calibrate + largest):
            break
        after = left - np.bincount(labels[members[index]], minlength=len(left))
        if (after[left > 0] > 0).all():
            left, largest = after, max(largest, len(members[index]))
            held.extend(members[index])
    fit = store.subset(np.setdiff1d(np.arange(len(store)), held))
    return split_held_out(fit, store.subset(np.sort(held).astype(int)), least_calibrate, seed)


def split_held_out(
    fit: DecodedImages, held: DecodedImages, least_calibrate: int, seed: int
) -> Split:
    """A quarter of the held-out images tune; the rest calibrate."""
    tune: list[int] = []
    if len(held):
        wanted = max(LEAST_TUNE, len(held) // 4)
        unit = units(held)
        members = _members(unit)
        for index in np.argsort(_positions(unit, held.labels, "random", seed + 1), kind="stable"):
            fits = len(held) - len(tune) - len(members[index]) >= least_calibrate
            if len(tune) < wanted and fits:
                tune.extend(members[index])
    if len(tune) < 2:
        raise DemurError(
            f"Too few images to hold out: {least_calibrate + LEAST_TUNE} are needed, in at least "
            f"two groups, and only {len(held)} are free once copies and groups stay together and "
            "each class keeps one. Add images or groups, or raise the false-alarm rate."
        )
    calibrate = np.setdiff1d(np.arange(len(held)), tune)
    return HeldOutSplit(fit, held.subset(np.sort(tune)), held.subset(calibrate))


def without_overlap(train: DecodedImages, held: DecodedImages) -> DecodedImages:
    """Drop training images that are copies of held-out ones, or share a group with them."""
    shared = np.isin(train.keys, held.keys)
    if train.dataset.groups is not None and held.dataset.groups is not None:
        held_groups = set(held.dataset.groups) - {""}
        shared |= np.array([group in held_groups for group in train.dataset.groups])
    if shared.any():
        warn(f"Left out {shared.sum()} training images that have a copy or their group in val/.")
    return train.subset(np.flatnonzero(~shared))


def folds(store: DecodedImages, order: str, seed: int) -> np.ndarray:
    """Each image's fold. `ordered` folds are runs of neighbouring files within each class."""
    unit = units(store)
    sizes = np.bincount(unit)
    if len(sizes) < 2:
        raise DemurError("All the images are copies of one image or in one group; folds need two.")
    count = min(FOLDS, len(sizes))
    ranked = np.argsort(_positions(unit, store.labels, order, seed), kind="stable")
    middles = np.cumsum(sizes[ranked]) - sizes[ranked] / 2
    fold = np.empty(len(sizes), dtype=np.int64)
    fold[ranked] = middles * count // len(store)
    return np.unique(fold, return_inverse=True)[1][unit]


def spread_sample(labels: np.ndarray, most: int, seed: int = 0) -> np.ndarray:
    """At most `most` indices in the classes' own proportions, with every class among them."""
    if len(labels) <= most:
        return np.arange(len(labels))
    position = _positions(np.arange(len(labels)), labels, "random", seed, offset=0)
    return np.sort(np.argsort(position, kind="stable")[:most])


def sample_of(dataset: Dataset, most: int) -> Dataset:
    """A `spread_sample` of a set that need not have labels."""
    labels = np.zeros(len(dataset), int) if dataset.labels is None else dataset.labels
    return dataset.subset(spread_sample(labels, most))


def _first_with_same(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _members(unit: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(unit, kind="stable"), np.cumsum(np.bincount(unit))[:-1])


def _positions(
    unit: np.ndarray, labels: np.ndarray, order: str, seed: int, offset: float = 0.5
) -> np.ndarray:
    """Where each unit lies within its class, from 0 to 1: any run of these is stratified."""
    first = np.unique(unit, return_index=True)[1]
    random = np.random.default_rng((seed + SEED_OFFSET) % 2**32)
    keys = first if order == "ordered" else random.permutation(len(first))
    ranked = np.lexsort((keys, labels[first]))
    classes = labels[first][ranked]
    rank = np.arange(len(first)) - np.searchsorted(classes, classes)
    positions = np.empty(len(first))
    positions[ranked] = (rank + offset) / np.bincount(classes)[classes]
    return positions
