"""Any kind of DATA, as its splits."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from demur.base.errors import DemurError, NoLabelsError
from demur.base.messages import say
from demur.base.text import listing
from demur.datasets import layouts, names
from demur.datasets.clips import with_frames
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.labels import meaning
from demur.datasets.layouts import by_boxes
from demur.datasets.layouts.place import Place, Readers
from demur.datasets.options import DEFAULTS, DataOptions
from demur.datasets.readers import annotations, archives, benchmarks, in_memory, tables
from demur.datasets.readers.archives import Archive
from demur.datasets.readers.manifest import Manifest
from demur.datasets.readers.npz import read_npz
from demur.datasets.readers.rows import read_labelled, read_rows
from demur.images.frames import clip_of

__all__ = ["Data", "DataOptions", "SplitName", "Splits", "resolve"]
# A path, a benchmark name, a Dataset, images, (images, labels[, classes]), a table such as a
# DataFrame, a PyTorch data set, or a dict from `train`, `val` and `test` to any of these.
Data = Any
SplitName = Literal["train", "val", "test"]
BOX_SUFFIXES = (".json", ".xml", *annotations.YAML_SUFFIXES)
SET_SUFFIXES = (".npz", ".zip", *tables.SUFFIXES, *BOX_SUFFIXES)
TABLE_SUFFIXES = (".txt", *tables.SUFFIXES)


@dataclass(frozen=True)
class Splits:
    name: str
    readers: Readers
    classes: Sequence[str] = ()

    def __contains__(self, split: SplitName) -> bool:
        """Whether the data itself has this split."""
        return split in self.readers

    def read(self, split: SplitName) -> Dataset:
        """That split, or all of data that has none. It may lack labels."""
        reader = self.readers.get(split) or self.readers.get(WHOLE)
        if reader is None and split == "test" and "val" in self:
            say(f"{self.name} has no test split, so val is taken.")
            reader = self.readers["val"]
        if reader is None:
            raise DemurError(
                f"{self.name} has {' and '.join(f'{name}/' for name in self.readers)} but no "
                f"{split}/. Name the folder of class folders, or the table, that you mean."
            )
        dataset = reader()
        is_all_good = len(self.classes) == 1 and dataset.names_no_class
        return dataset.as_one_class(self.classes[0]) if is_all_good else dataset

    def labelled(self, split: SplitName) -> Dataset:
        dataset = self.read(split)
        try:
            dataset.required_labels()
        except NoLabelsError as error:
            if len(self.readers) < 2 or not Path(self.name).is_dir():
                raise
            raise NoLabelsError(
                f"{error} {listing(list(self.readers))} were taken for splits; if they are "
                "classes, give --layout classes."
            ) from None
        return dataset


def resolve(data: Data, options: DataOptions = DEFAULTS, classes: Sequence[str] = ()) -> Splits:
    """`classes` are those of the model that the data is for. They settle what a folder's name
    leaves open, and images without a label belong to a model's only class."""
    name = str(data) if in_memory.is_path(data) else "The data"
    if isinstance(data, Dataset):
        return Splits(name, {WHOLE: lambda: data}, classes)

    def read(reader: Callable[[], Dataset]) -> Dataset:
        return with_frames(reader(), options.every)

    readers = _readers(data, options, classes)
    return Splits(name, {split: partial(read, one) for split, one in readers.items()}, classes)


def _readers(data: Data, options: DataOptions, classes: Sequence[str]) -> Readers:
    if is_benchmark(data):
        read = partial(benchmarks.open_benchmark, data, data_root=options.data_root)
        splits = (WHOLE,) if ":" in data else ("train", "test")
        return {split: partial(read, split) for split in splits}
    if is_split_dict(data):
        return _of_dict(data, options, classes)
    if tables.is_table(data, options):
        return _of_table(Manifest(tables.table_of(data), options))
    if not in_memory.is_path(data):
        return {WHOLE: partial(_read_objects, data, options)}
    path = existing(data)
    if path.is_dir() or path.suffix.lower() == ".zip":
        folder, archive = as_folder(path, options)
        found = layouts.readers_of(Place(folder, options, frozenset(map(meaning, classes))))

        def read_split(split: str) -> Dataset:
            return named(found[split](), path, archive)

        return {split: partial(read_split, split) for split in found}
    if path.suffix.lower() == ".npz":
        return {WHOLE: partial(read_npz, path, labelled=True)}
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _of_table(Manifest(tables.read_table(path, options), options))
    if path.suffix.lower() in BOX_SUFFIXES:
        return by_boxes.in_file(path, Place(path.parent, options)).readers()
    if clip_of(path):
        return {WHOLE: partial(Dataset.of, path.stem, [path], origin=str(path.absolute()))}
    raise DemurError(
        f"{path} is not a folder of class folders, nor a file of these kinds: "
        f"{', '.join(SET_SUFFIXES)}."
    )


def _of_dict(data: Mapping[str, Data], options: DataOptions, classes: Sequence[str]) -> Readers:
    def read(split: Any, keys: list[str]) -> Dataset:
        if len(keys) > 1:
            raise DemurError(f"Both '{keys[0]}' and '{keys[1]}' could be the {split} split.")
        return resolve(data[keys[0]], options, classes).read(split)

    return {split: partial(read, split, keys) for split, keys in names.splits_among(data).items()}


def _of_table(manifest: Manifest) -> Readers:
    by_split = (manifest.rows_by_folder or manifest.rows_by_split).items()
    return {split: partial(read_labelled, [(manifest, rows)], split) for split, rows in by_split}


def _read_objects(data: Data, options: DataOptions) -> Dataset:
    if isinstance(data, tuple) and len(data) in (2, 3) and not in_memory.is_path(data[1]):
        if not tables.is_table(data[0], options):
            return Dataset.of("images", in_memory.sources_of(data[0], options), *data[1:])
        manifest = Manifest(tables.table_of(data[0]), options)
        return Dataset.of("images", read_rows([(manifest, manifest.rows)]).items, *data[1:])
    if in_memory.is_pixels(data):
        return Dataset.of("images", in_memory.sources_of(data, options))
    if isinstance(data, Mapping) or not in_memory.is_collection(data):
        raise DemurError(
            "Labelled data is a folder, a table, an .npz, a name, (images, labels) or a data set "
            "that yields an image and its label."
        )
    return in_memory.read_examples(data, options)


def is_split_dict(data: Data) -> bool:
    is_dict = isinstance(data, Mapping) and all(isinstance(key, str) for key in data)
    return is_dict and any(found.is_plain for found in map(names.split_word, data) if found)


def is_benchmark(data: Data) -> bool:
    return isinstance(data, str) and not os.path.lexists(data) and benchmarks.is_name(data)


def existing(data: Data) -> Path:
    if not str(data) or not Path(data).exists():
        raise DemurError(f"There is no file or folder '{data}'.{benchmarks.suggestion(str(data))}")
    return Path(data)


def as_folder(path: Path, options: DataOptions) -> tuple[Path, Archive | None]:
    archive = None if path.is_dir() else archives.unpacked(path, options.encoding)
    return archive.folder if archive else path, archive


def named(dataset: Dataset, path: Path, archive: Archive | None) -> Dataset:
    """Under the name that the user gave, whichever folder or table inside was read."""
    if archive is None:
        name = path.absolute().name if path.name not in ("", "..") else path.resolve().name
        return replace(dataset, name=name)
    return replace(dataset, name=path.stem, origin=str(path.absolute()), archive=archive)
