"""A folder whose layout is in question."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.base.text import canonical
from demur.datasets import names
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.labels import is_unlabelled, meaning
from demur.datasets.options import DataOptions
from demur.datasets.readers import folders, tables
from demur.datasets.readers.manifest import Manifest
from demur.images.image_files import looks_like_image
from demur.images.sources import path_of

# For each split, or for WHOLE. A split is read only when asked for, so a faulty test/ stops no
# training.
Readers = dict[str, Callable[[], Dataset]]


@dataclass(frozen=True)
class Place:
    folder: Path
    options: DataOptions
    classes: Collection[str] = ()  # the meanings of a model's, if there is one
    split: str | None = None  # that this folder is, or lies in
    manifests: dict[Path, list[Manifest]] = field(default_factory=dict)  # by folder; read once

    def at(self, folder: Path) -> "Place":
        return replace(self, folder=folder)

    @property
    def chosen(self) -> str | None:
        """The layout that the user gave for this level."""
        outer, _, inner = (self.options.layout or "").partition("/")
        return (inner if self.split else outer) or None

    def option(self, layout: str) -> str:
        """What a user would give to choose that layout here."""
        return f"--layout {'splits/' if self.split else ''}{layout}"

    def is_class(self, folder: Path) -> bool:
        return meaning(folder.name) in self.classes

    @cached_property
    def subfolders(self) -> list[Path]:
        return folders.subfolders(self.folder)

    @cached_property
    def unlabelled(self) -> list[Path]:
        return [
            path
            for path in self.subfolders
            if is_unlabelled(canonical(path.name), self.options) and not self.is_class(path)
        ]

    @cached_property
    def inner(self) -> list[Path]:
        """The subfolders that could be splits or classes."""
        return [path for path in self.subfolders if path not in self.unlabelled and _has_data(path)]

    @cached_property
    def split_folders(self) -> dict[str, list[Path]]:
        """Those that are named as the splits of one set, whatever they hold."""
        named = {} if self.split else names.splits_among(path.name for path in self.inner)
        return {split: [self.folder / name for name in tied] for split, tied in named.items()}

    @property
    def named_as_splits(self) -> list[Path]:
        return [path for paths in self.split_folders.values() for path in paths]

    @property
    def others(self) -> list[Path]:
        named = self.named_as_splits
        return [path for path in self.inner if path not in named]

    @cached_property
    def tables(self) -> list[Path]:
        entries = folders.listed(self.folder)
        found = (one for one in entries if one.name.lower().endswith(tables.SUFFIXES))
        return sorted(self.folder / one.name for one in found if one.is_file())

    def report_the_rest(self, taken: Collection[Path], why: str) -> None:
        """Count the images here that are in none of the `taken` folders."""
        folders.report_left_out(self.unlabelled, "without a label (see --unlabelled)")
        accounted = {*taken, *self.unlabelled}
        rest = [path for path in self.subfolders if path not in accounted]
        folders.report_left_out([*rest, *folders.files_in(self.folder)], why)


def divided(readers: Readers, split_of: Callable[[Path], str | None], by: str) -> Readers:
    """Takes the files that belong to val or test out of the training set, unless that is all."""
    if (key := next((one for one in ("train", WHOLE) if one in readers), None)) is None:
        return readers
    dataset = readers[key]()
    files = (path_of(dataset.items[row]) for row in dataset.rows)
    splits = np.array([(file and split_of(file)) or "train" for file in files])
    if not 0 < (count := int((splits != "train").sum())) < len(dataset):
        return readers | {key: lambda: dataset}
    say(f"{by} sets {count:,} of these aside for {' or '.join(sorted({*splits} - {'train'}))}.")

    def read(split: str) -> Dataset:
        return replace(dataset.subset(np.flatnonzero(splits == split)), origin=dataset.origin)

    others = {split: reader for split, reader in readers.items() if split != key}
    return {**{split: partial(read, split) for split in map(str, {*splits})}, **others}


def only(paths: Sequence[Path], split: str) -> Path:
    if len(paths) > 1:
        what = f"the {split} split" if split else "the labels"
        raise DemurError(f"Both {paths[0]} and {paths[1]} could be {what}. Give one as the data.")
    return paths[0]


def _has_data(folder: Path) -> bool:
    def is_data(path: Path) -> bool:
        return path.suffix.lower() == ".parquet" or looks_like_image(path)

    # Nearly always true of any one file, which spares the sorted walk.
    some = [Path(entry.path) for entry in folders.listed(folder)[:1] if entry.is_file()]
    return any(map(is_data, some)) or any(map(is_data, folders.files_below(folder)))
