"""Splits and folds that keep copies of one image, and rows of one group, together."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import listing
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages
from demur.features import near_duplicates

FOLDS = 5
LEAST_TUNE = 5
_STRETCHES = 2 * FOLDS  # so that a held-out fifth has one to tune with and one to calibrate
_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 2000
# A fit that lacks most of a class takes the rest for unknown, and those scores set the threshold.
MOST_HELD_OF_CLASS = 0.5
# Added to every seed. Sorting by the permutation of a seed that people use, such as 0 or 42, would
# undo their own shuffle with it, and split the images in their earlier order.
SEED_OFFSET = 0x5A3F1E


@dataclass(frozen=True)
class HeldOutSplit:
    """Three sets that share no image, so that the false-alarm rate is a guarantee."""

    fit: DecodedImages  # the network and the neighbour bank
    tune: DecodedImages  # fusion scales and temperature
    calibrate: DecodedImages  # p-values only

    @property
    def held_out(self) -> list[DecodedImages]:
        return [self.tune, self.calibrate]

    @property
    def is_exact(self) -> bool:
        return True


@dataclass(frozen=True)
class CrossFitSplit:
    """The same images fit and tune, each scored by a fold that left it out. Without `validation`
    they calibrate too, and the false-alarm rate is approximate."""

    fit: DecodedImages
    validation: DecodedImages | None = None

    @property
    def calibrate(self) -> DecodedImages:
        return self.fit if self.validation is None else self.validation

    @property
    def held_out(self) -> list[DecodedImages]:
        return [] if self.validation is None else [self.validation]

    @property
    def is_exact(self) -> bool:
        return self.validation is not None


Split = HeldOutSplit | CrossFitSplit


def units(store: DecodedImages, *further: np.ndarray) -> np.ndarray:
    """A number for each image, shared by images that must stay on one side: copies, rows of one
    group, and those that share a value in any `further` array."""
    return near_duplicates.merged(store.keys, *further, store.dataset.group_numbers())


def with_few_groups_parted(
    store: DecodedImages, copies: np.ndarray
) -> tuple[DecodedImages, list[str]]:
    """The images, and the classes that have lost their groups because one holds half of the class
    or more. Holding that one out would leave the class hardly known. `copies` stay together."""
    if (groups := store.dataset.groups) is None:
        return store, []
    labels, alone = store.labels, near_duplicates.merged(store.keys, copies)
    whole, least = units(store, copies), _largest_share(alone, labels)
    is_parted = np.zeros(len(least), bool)
    # Copies can tie a class's groups into one. Parting other classes first may undo such a tie.
    for ties in ((), (copies,)):
        largest = _largest_share(units(store, *ties), labels)
        is_parted |= (largest >= MOST_HELD_OF_CLASS) & (largest > least)
        dataset = replace(store.dataset, groups=np.where(is_parted[labels], "", groups))
        store = replace(store, dataset=dataset)
    names = [store.dataset.classes[label] for label in np.flatnonzero(is_parted)]
    if names:
        store = replace(_in_stretches(store, is_parted, alone), whole_units=whole)
    return store, names


def _in_stretches(store: DecodedImages, is_parted: np.ndarray, copies: np.ndarray) -> DecodedImages:
    """Neighbouring frames vouch for each other, so a parted video is held out by stretches of
    time. Near copies go with the first of them, or they would chain the stretches together."""
    groups, is_frame = np.array(store.dataset.groups), store.dataset.are_frames()
    for label in np.flatnonzero(is_parted):
        rows = np.flatnonzero(is_frame & (store.labels == label))
        first, unit = np.unique(copies[rows], return_index=True, return_inverse=True)[1:]
        start = np.searchsorted(np.sort(first[unit]), first[unit])
        groups[rows] = [f"stretch {label}.{at * _STRETCHES // len(rows)}" for at in start]
    return replace(store, dataset=replace(store.dataset, groups=groups))


def _class_shares(side: np.ndarray, labels: np.ndarray) -> csr_array:
    """Sides x classes: the share of each class on each side."""
    counts = csr_array((np.ones(len(side)), (side, labels)))
    counts.data /= np.bincount(labels)[counts.indices]
    return counts


def _largest_share(side: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return _class_shares(side, labels).max(axis=0).toarray().ravel()


def counted_rows(store: DecodedImages) -> np.ndarray:
    """Near copies pass or fail together, so one stands for them all in a promise."""
    if store.near_duplicates is None:
        return np.arange(len(store))
    return one_of_each(store, store.near_duplicates)


def independent_rows(store: DecodedImages) -> np.ndarray:
    """For a promise with a confidence, the rows of one group count once too."""
    return one_of_each(store, units(store) if store.whole_units is None else store.whole_units)


def one_of_each(store: DecodedImages, group: np.ndarray) -> np.ndarray:
    """The hash decides, since the first of a group is often its best shot."""
    order = np.argsort(store.keys, kind="stable")
    return np.sort(order[np.unique(group[order], return_index=True)[1]])


def held_out_count(total: int, least_calibrate: int) -> int:
    usual = min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * total))
    return max(usual, least_calibrate + LEAST_TUNE)


def hold_out(
    store: DecodedImages,
    least_calibrate: int,
    order: str,
    seed: int,
    most_of_class: float = MOST_HELD_OF_CLASS,
) -> HeldOutSplit:
    """Hold out the same share of each class. More than `most_of_class` is taken only if too few
    would calibrate otherwise, and never the last of a class."""
    unit, labels = units(store), store.labels
    members, counts = near_duplicates.members(unit), _counted_in(store, unit)
    sizes, wanted = np.bincount(labels), held_out_count(len(store), least_calibrate)
    least = held_out_count(0, least_calibrate)

    def taking(ranked: np.ndarray, *limits: tuple[float, int]) -> HeldOutSplit:
        held: list[int] = []
        free, left, counted, largest = ranked.tolist(), sizes, 0, 0
        for most, enough in limits:
            candidates, free = free, []
            for index in candidates:
                # Enough must be left to calibrate, whichever unit goes to tune.
                if len(held) >= enough and counted >= least_calibrate + largest:
                    break
                after = left - np.bincount(labels[members[index]], minlength=len(left))
                if ((after > 0) & (after >= (1 - most) * sizes))[sizes > 0].all():
                    left, counted = after, counted + counts[index]
                    largest = max(largest, counts[index])
                    held.extend(members[index])
                else:
                    free.append(index)
        fit = store.subset(np.setdiff1d(np.arange(len(store)), held))
        return split_held_out(fit, store.subset(np.sort(held).astype(int)), least_calibrate, seed)

    ranked = np.argsort(-_positions(unit, labels, order, seed), kind="stable")
    with suppress(DemurError):
        return taking(ranked, (most_of_class, wanted), (1, least))
    # A large unit may have been the last of its class, and so have had to stay.
    return taking(ranked[np.argsort(-counts[ranked], kind="stable")], (1, least))


def split_held_out(
    fit: DecodedImages, held: DecodedImages, least_calibrate: int, seed: int
) -> HeldOutSplit:
    """A quarter of the held-out images tune; the rest calibrate."""
    tune: list[int] = []
    left = distinct = len(counted_rows(held))
    if len(held):
        wanted = max(LEAST_TUNE, len(held) // 4)
        unit = units(held)
        members, counts = near_duplicates.members(unit), _counted_in(held, unit)
        for index in np.argsort(_positions(unit, held.labels, "random", seed + 1), kind="stable"):
            if len(tune) < wanted and left - counts[index] >= least_calibrate:
                tune.extend(members[index])
                left -= counts[index]
    if len(tune) < 2:
        raise DemurError(
            f"Too few images to hold out: {least_calibrate + LEAST_TUNE} are needed, in at least "
            f"two groups, and only {distinct} are free once near copies count as one, groups stay "
            "together and each class keeps one. Add images or groups, or raise the false-alarm "
            "rate."
        )
    calibrate = np.setdiff1d(np.arange(len(held)), tune)
    return HeldOutSplit(fit, held.subset(np.sort(tune)), held.subset(calibrate))


def without_overlap(train: DecodedImages, held: DecodedImages) -> DecodedImages:
    """Drop training images that are copies of held-out ones, or share a group with them."""
    shared = np.isin(train.keys, held.keys)
    if train.dataset.groups is not None and held.dataset.groups is not None:
        held_groups = set(held.dataset.groups) - {""}
        shared |= np.array([group in held_groups for group in train.dataset.groups])
    return without_leaks(train, shared, "a copy or their group")


def without_leaks(train: DecodedImages, is_leaked: np.ndarray, what: str) -> DecodedImages:
    if not is_leaked.any():
        return train
    example = train.dataset.path(int(is_leaked.argmax()))
    if len(emptied := np.setdiff1d(train.labels, train.labels[~is_leaked])):
        names = listing([train.dataset.classes[label] for label in emptied])
        example = train.dataset.path(int((train.labels == emptied[0]).argmax()))
        raise DemurError(
            f"All the training images of {names} have {what} in val/, such as {example}. "
            "Put other images in val/, or train on train/ alone."
        )
    warn(
        f"Left out {is_leaked.sum():,} training images that have {what} in val/, such as {example}."
    )
    return train.subset(np.flatnonzero(~is_leaked))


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
    unavoidable = _largest_share(unit, store.labels).clip(min=MOST_HELD_OF_CLASS)
    if (_largest_share(fold[unit], store.labels) > unavoidable).any():
        fold = _evenly_dealt(unit, store.labels, count)
    return np.unique(fold, return_inverse=True)[1][unit]


def _evenly_dealt(unit: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Each unit's fold, for units that span classes: those that weigh most in a class go first,
    each to the fold that has least of its classes."""
    shares = _class_shares(unit, labels)
    load, fold = np.zeros((count, shares.shape[1])), np.empty(shares.shape[0], np.int64)
    for index in np.argsort(-shares.max(axis=1).toarray().ravel(), kind="stable"):
        entries = slice(*shares.indptr[index : index + 2])
        classes, own = shares.indices[entries], shares.data[entries]
        fold[index] = np.lexsort((load.sum(axis=1), load[:, classes] @ own))[0]
        load[fold[index], classes] += own
    return fold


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


def _counted_in(store: DecodedImages, unit: np.ndarray) -> np.ndarray:
    return np.bincount(unit[counted_rows(store)], minlength=unit.max() + 1)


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
