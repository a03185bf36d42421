"""Turning any kind of DATA into a Dataset."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from demur.base.errors import DemurError, NoLabelsError
from demur.base.messages import warn
from demur.datasets import part_names
from demur.datasets.dataset import Dataset
from demur.datasets.discovery import Explorer, Layout, layout_of_table
from demur.datasets.readers import archives, benchmarks, folders, in_memory, tables
from demur.datasets.readers.archives import Archive
from demur.datasets.readers.in_memory import is_path
from demur.datasets.readers.manifest import WHOLE, Manifest, all_rows, read_rows
from demur.datasets.readers.npz import read_npz
from demur.images import arrays

# A path, a benchmark name, a Dataset, images, (images, labels[, classes]), a table such as a
# DataFrame, a PyTorch data set, or a dict from `train`, `val` and `test` to any of these.
Data = Any
Part = Literal["train", "val", "test"]
_LISTS = (".npz", ".zip", *tables.SUFFIXES)


def open_labelled(
    data: Data,
    part: Part,
    data_root: str | None = None,
    group_by_folder: bool = False,
    classes: Collection[str] = (),
) -> Dataset:
    """Of DATA with train, val and test parts, or a benchmark name without a part, take `part`.

    `classes` are a model's: a lone folder with such a name is that class, and not a wrapper.
    """
    if _is_benchmark(data):
        dataset = benchmarks.open_benchmark(str(data), part, data_root)
    else:
        dataset = _layout(data, Explorer(group_by_folder, classes)).read(part)
    dataset.required_labels()
    return dataset


def open_perhaps_labelled(
    data: Data,
    part: Part,
    data_root: str | None = None,
    group_by_folder: bool = False,
    classes: Collection[str] = (),
) -> Dataset:
    """As `open_labelled`, but DATA with no labels at all gives all its images."""
    try:
        return open_labelled(data, part, data_root, group_by_folder, classes)
    except NoLabelsError:
        return open_unlabelled(data, data_root, part)


def open_validation(data: Data, group_by_folder: bool = False) -> Dataset | None:
    if _is_benchmark(data) or (is_path(data) and not Path(data).exists()):
        return None
    layout = _layout(data, Explorer(group_by_folder))
    if "val" not in layout.readers:
        return None
    dataset = layout.readers["val"]()
    dataset.required_labels()
    return dataset


def open_unlabelled(data: Data, data_root: str | None = None, part: Part = "test") -> Dataset:
    """Every image of the DATA. `part` matters only for a benchmark name."""
    if isinstance(data, Dataset):
        return data
    if in_memory.is_images_and_labels(data):
        data = data[0]
    if _is_split_dict(data):
        raise DemurError(f"The data has the parts {', '.join(map(str, data))}; give one of them.")
    if tables.is_table(data):
        return _every_row([tables.table_of(data)])
    if not is_path(data):
        return Dataset.of("images", in_memory.sources_of(data))
    if _is_benchmark(data):
        return benchmarks.open_benchmark(str(data), part, data_root)
    path = _existing(data)
    if (archive := _unpacked(path)) or path.is_dir():
        read = partial(_every_image, archive.folder if archive else path)
        return _read_folder(read, path, archive)
    if path.suffix.lower() == ".npz":
        return read_npz(path, labelled=False)
    if _is_table_file(path):
        return _every_row([tables.read_table(path)])
    return Dataset.of(path.stem, [path], origin=str(path.absolute()))


def open_named(sets: Data, data_root: str | None = None) -> dict[str, Dataset]:
    """One set, a list of paths, or a dict from names to sets."""
    if isinstance(sets, Mapping):
        return {str(name): open_unlabelled(data, data_root) for name, data in sets.items()}
    is_list = isinstance(sets, list | tuple)
    if not (is_list and all(isinstance(data, str | os.PathLike | Dataset) for data in sets)):
        sets = [sets]
    named: dict[str, Dataset] = {}
    for data in sets:
        dataset = open_unlabelled(data, data_root)
        name = dataset.name if dataset.name not in named else str(data)
        if name in named:
            raise DemurError(f"The unknown set '{name}' is given twice.")
        named[name] = dataset
    return named


def long_name(name: str, dataset: Dataset) -> str:
    """A folder called `test` is better known as `flowers/test`."""
    part = part_names.parse(name)
    if name != dataset.name or dataset.origin is None or not (part and part.is_plain):
        return name
    folders_above = [one.name for one in Path(dataset.origin).parents]
    return f"{folders_above[0]}/{name}" if any(folders_above) else name


def open_inputs(inputs: Data, data_root: str | None = None) -> Iterator[Dataset]:
    """What `predict` takes: one image or DATA, or any iterable of them. Order is kept."""
    is_single = in_memory.is_one_image(inputs) or in_memory.is_pixels(inputs) or _is_set(inputs)
    if not is_single and not in_memory.is_collection(inputs):
        raise DemurError(f"Cannot predict on a {type(inputs).__name__}; give images or paths.")
    items = [inputs] if is_single else (image for image, _ in in_memory.examples(inputs))
    for position, item in enumerate(items):
        name = f"input {position}"
        if _is_set(item):
            yield open_unlabelled(item, data_root)
        elif arrays.is_array(item) and item.ndim == 4:
            yield Dataset.of(name, arrays.as_batch(item, name))
        else:
            yield Dataset.of(name, [in_memory.source_of(item, name)])


def _layout(data: Data, explorer: Explorer) -> Layout:
    if _is_split_dict(data):
        named = part_names.grouped(list(data))
        if tied := [names for names in named.values() if len(names) > 1]:
            raise DemurError(f"Both '{tied[0][0]}' and '{tied[0][1]}' could be one split.")
        read = partial(open_labelled, group_by_folder=explorer.group_by_folder)
        return Layout("The data", {p: partial(read, data[named[p][0]], p) for p in named})  # type: ignore[arg-type]
    if not is_path(data):
        if tables.is_table(data):
            return layout_of_table(tables.table_of(data))
        return Layout("The data", {WHOLE: partial(_read_objects, data)})
    path = _existing(data)
    if (archive := _unpacked(path)) or path.is_dir():
        found = explorer.layout(archive.folder if archive else path)
        readers = {p: partial(_read_folder, one, path, archive) for p, one in found.readers.items()}
        return Layout(str(path), readers, found.doubts)
    if path.suffix.lower() == ".npz":
        return Layout(str(path), {WHOLE: partial(read_npz, path, labelled=True)})
    if _is_table_file(path):
        return layout_of_table(tables.read_table(path))
    raise DemurError(
        f"{path} is not a folder of class folders, nor a file of these kinds: {', '.join(_LISTS)}."
    )


def _read_objects(data: Data) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple) and len(data) in (2, 3) and not is_path(data[1]):
        images = open_unlabelled(data[0]).items if tables.is_table(data[0]) else None
        return Dataset.of("images", images or in_memory.sources_of(data[0]), *data[1:])
    if in_memory.is_pixels(data) or isinstance(data, Mapping) or not in_memory.is_collection(data):
        raise (NoLabelsError if in_memory.is_pixels(data) else DemurError)(
            "Labelled data is a folder, a table, an .npz, a name, (images, labels) or a data set "
            "that yields an image and its label."
        )
    return in_memory.read_examples(data)


def _every_row(shards: list[tables.Table]) -> Dataset:
    return read_rows([all_rows(Manifest(table)) for table in shards], labelled=False)


def _every_image(folder: Path) -> Dataset:
    if next(folders.image_files(folder), None) is None:
        shards = [path for path in folders.files_below(folder) if path.suffix == ".parquet"]
        if shards:
            return _every_row(list(map(tables.read_table, shards)))
    return folders.read_unlabelled(folder, folder.name)


def _read_folder(read: Callable[[], Dataset], path: Path, archive: Archive | None) -> Dataset:
    """Under the name that the user gave, whichever folder or table inside was read."""
    if archive is None:
        name = path.absolute().name if path.name not in ("", "..") else path.resolve().name
        return replace(read(), name=name)
    if archive.doubt:
        warn(archive.doubt)
    return replace(read(), name=path.stem, origin=str(path.absolute()), archive=archive)


def _unpacked(path: Path) -> Archive | None:
    return archives.unpacked(path) if path.suffix.lower() == ".zip" and not path.is_dir() else None


def _is_table_file(path: Path) -> bool:
    return path.suffix.lower() in (".txt", *tables.SUFFIXES)


def _is_split_dict(data: Data) -> bool:
    is_dict = isinstance(data, Mapping) and all(isinstance(key, str) for key in data)
    return is_dict and any(found.is_plain for found in map(part_names.parse, data) if found)


def _is_benchmark(data: Data) -> bool:
    return isinstance(data, str) and not os.path.lexists(data) and benchmarks.is_name(data)


def _is_set(data: Data) -> bool:
    if not is_path(data):
        return isinstance(data, Dataset) or tables.is_table(data) or _is_split_dict(data)
    path = Path(data)
    is_list = path.suffix.lower() in _LISTS
    return is_list or _is_benchmark(data) or (os.path.lexists(path) and path.is_dir())


def _existing(data: Data) -> Path:
    if not str(data) or not Path(data).exists():
        raise DemurError(f"There is no file or folder '{data}'.{benchmarks.suggestion(str(data))}")
    return Path(data)
