"""What a model keeps of its images so that it can be taught: numbers, and no pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from demur.features.near_duplicates import merged
from demur.model.seen import OUTLIER

# An image is fitted on, or only sets the threshold. An unlabelled one has the model's guess.
FITTED, HELD_OUT, UNLABELLED = range(3)
CORRUPTED = "corrupted."  # before the name of a vector of the image's corrupted view
_VECTORS = "vectors."


@dataclass(frozen=True, eq=False)
class TrainingFeatures:
    """A table with a row for each image."""

    keys: np.ndarray  # short hashes of the pixels
    labels: np.ndarray  # OUTLIER for a thing to refuse
    roles: np.ndarray
    groups: np.ndarray  # the least key among the images that stay on one side of every split
    duplicates: np.ndarray  # and among those that count as one
    rounds: np.ndarray  # the teaching that brought it; 0 for training
    guesses: np.ndarray  # these two by a model that was fitted without it
    unknown: np.ndarray
    vectors: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        if any(len(column) != len(self) for column in self.as_arrays().values()):
            raise ValueError("the training features' columns differ in length")

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_fitted(self) -> np.ndarray:
        """Known images that the model learns from."""
        return (self.roles == FITTED) & (self.labels != OUTLIER)

    def as_arrays(self) -> dict[str, np.ndarray]:
        plain = {one.name: getattr(self, one.name) for one in fields(self)[:-1]}
        return plain | {_VECTORS + name: column for name, column in self.vectors.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingFeatures":
        vectors = {k.removeprefix(_VECTORS): v for k, v in arrays.items() if k.startswith(_VECTORS)}
        return cls(**{one.name: arrays[one.name] for one in fields(cls)[:-1]}, vectors=vectors)

    def packed(self) -> dict[str, np.ndarray]:
        """For the file, without the corrupted views that only repeat the plain ones."""
        arrays, differs = self.as_arrays(), np.zeros(len(self), bool)
        pairs = _corrupted_and_plain(arrays)
        for corrupted, plain in pairs:
            differs |= (arrays[corrupted] != arrays[plain]).any(axis=1)
        return arrays | {name: arrays[name][differs] for name, _ in pairs} | {"corrupted": differs}

    @classmethod
    def unpacked(cls, stored: Mapping[str, np.ndarray]) -> "TrainingFeatures":
        arrays = dict(stored)
        for corrupted, plain in _corrupted_and_plain(stored):
            arrays[corrupted] = stored[plain].copy()
            arrays[corrupted][stored["corrupted"]] = stored[corrupted]
        return cls.from_arrays(arrays)

    def rows(self, rows: np.ndarray) -> "TrainingFeatures":
        return self.from_arrays({name: one[rows] for name, one in self.as_arrays().items()})

    @classmethod
    def joined(cls, several: Sequence["TrainingFeatures"]) -> "TrainingFeatures":
        tables = [one.as_arrays() for one in several]
        return cls.from_arrays({k: np.concatenate([one[k] for one in tables]) for k in tables[0]})

    def bounded(self, most: int, *groupings: np.ndarray) -> "TrainingFeatures":
        groups = merged(self.groups, *groupings)
        kinds = np.column_stack([self.labels, self.roles, self.rounds > 0])
        return self.rows(spread_rows(self.keys, kinds, self.rounds, groups, most))


def _corrupted_and_plain(arrays: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    return [(name, name.replace(CORRUPTED, "")) for name in arrays if CORRUPTED in name]


def spread_rows(
    keys: np.ndarray, kinds: np.ndarray, rounds: np.ndarray, groups: np.ndarray, most: int
) -> np.ndarray:
    """At most `most` rows. Half of the room is shared equally among the kinds, so that nothing
    wears a class down, and the rest by their sizes. Within a kind the rounds take turns, so that
    a few corrections outlast many later images; within a round, the groups do. The hash decides
    the rest, which favours the images that have a corrupted view."""
    if len(keys) <= most:
        return np.arange(len(keys))
    kind = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    rank = _ranks([kind, rounds, groups], keys)
    rank = _ranks([kind, rounds], keys, rank)
    rank = _ranks([kind], keys, rank)
    sizes = np.bincount(kind)
    assured = most // (2 * len(sizes))
    position = np.where(rank < assured, rank - assured, rank / sizes[kind])
    return np.sort(np.argsort(position, kind="stable")[:most])


def _ranks(within: list[np.ndarray], *by: np.ndarray) -> np.ndarray:
    """Each row's place among those with the same values `within`. The last of `by` leads."""
    cell = np.unique(np.column_stack(within), axis=0, return_inverse=True)[1].ravel()
    order = np.lexsort((*by, cell))
    ranks = np.empty(len(cell), np.int64)
    ranks[order] = np.arange(len(cell)) - np.searchsorted(cell[order], cell[order])
    return ranks
