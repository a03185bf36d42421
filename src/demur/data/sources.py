"""Turning any kind of DATA into a Dataset."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.data import arrays, benchmarks, folders, manifest
from demur.data.dataset import Dataset
from demur.data.decode import Source
from demur.data.npz import read_npz

Data = Any  # a path, a benchmark name, a Dataset, images, or (images, labels[, classes])
Part = Literal["train", "val", "test"]


def open_labelled(
    data: Data, part: Part, data_root: str | None = None, group_by_folder: bool = False
) -> Dataset:
    """Of a folder with train/ val/ test/, or a benchmark name without a part, take `part`."""
    if isinstance(data, Dataset):
        dataset = data
    elif isinstance(data, tuple) and len(data) in (2, 3) and not _is_one_image(data[1]):
        dataset = Dataset.of("images", _items(data[0]), *data[1:])
    elif not _is_path(data):
        raise DemurError("Labelled data is a folder, a CSV, an .npz, a name or (images, labels).")
    elif _is_benchmark(data):
        dataset = benchmarks.open_benchmark(str(data), part, data_root)
    elif (path := _existing(data)).is_dir():
        dataset = folders.read_classes(_folder_of(path, part), _stem(path), group_by_folder)
    else:
        dataset = _read_file(path, labelled=True)
    dataset.required_labels()
    return dataset


def open_validation(data: Data, group_by_folder: bool = False) -> Dataset | None:
    if _is_path(data) and Path(data).is_dir() and "val" in folders.parts_of(Path(data)):
        return open_labelled(data, "val", group_by_folder=group_by_folder)
    return None


def open_unlabelled(data: Data, data_root: str | None = None, part: Part = "test") -> Dataset:
    """Every image of the DATA. `part` matters only for a benchmark name."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, tuple) and len(data) in (2, 3) and not _is_one_image(data[1]):
        data = data[0]
    if not _is_path(data):
        return Dataset.of("images", _items(data))
    if _is_benchmark(data):
        return benchmarks.open_benchmark(str(data), part, data_root)
    path = _existing(data)
    if path.is_dir():
        return folders.read_unlabelled(path, _stem(path))
    return _read_file(path, labelled=False)


def open_inputs(inputs: Data, data_root: str | None = None) -> Iterator[Dataset]:
    """What `predict` takes: one image or DATA, or any iterable of them. Order is kept."""
    is_single = _is_one_image(inputs) or isinstance(inputs, Dataset) or arrays.is_array(inputs)
    if not is_single and not isinstance(inputs, Iterable):
        raise DemurError(f"Cannot predict on a {type(inputs).__name__}; give images or paths.")
    for position, item in enumerate([inputs] if is_single else inputs):
        name = f"input {position}"
        if isinstance(item, Dataset) or (_is_path(item) and _is_collection(item)):
            yield open_unlabelled(item, data_root)
        elif arrays.is_array(item) and item.ndim == 4:
            yield Dataset.of(name, arrays.as_batch(item, name))
        else:
            yield Dataset.of(name, [_source(item, name)])


def _is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_one_image(data: Data) -> bool:
    if arrays.is_array(data):
        return data.ndim in (2, 3)
    return _is_path(data) or isinstance(data, bytes | Image.Image)


def _is_benchmark(data: Data) -> bool:
    return isinstance(data, str) and not os.path.lexists(data) and benchmarks.is_name(data)


def _is_collection(data: Data) -> bool:
    path = Path(data)
    is_list = path.suffix.lower() in (".npz", ".csv", ".tsv")
    return is_list or _is_benchmark(data) or (os.path.lexists(path) and path.is_dir())


def _existing(data: Data) -> Path:
    if not str(data) or not Path(data).exists():
        raise DemurError(f"There is no file or folder '{data}'.{benchmarks.suggestion(str(data))}")
    return Path(data)


def _stem(path: Path) -> str:
    return path.absolute().name if path.name not in ("", "..") else path.resolve().name


def _folder_of(path: Path, part: Part) -> Path:
    parts = folders.parts_of(path)
    if not parts or part in parts:
        return parts.get(part, path)
    if part == "test" and "val" in parts:
        warn(f"{path} has no test/; using val/, on which the threshold may have been set.")
        return parts["val"]
    raise DemurError(
        f"{path} has {' and '.join(f'{name}/' for name in parts)} but no {part}/. "
        "Name the folder of class folders that you mean."
    )


def _read_file(path: Path, labelled: bool) -> Dataset:
    if path.suffix.lower() == ".npz":
        return read_npz(path, labelled)
    if path.suffix.lower() in manifest.SUFFIXES:
        return manifest.read_manifest(path, labelled)
    if labelled:
        raise DemurError(f"{path} is not a folder of class folders, a .csv or an .npz file.")
    return Dataset.of(path.stem, [path], origin=str(path.absolute()))


def _items(images: Any) -> Any:
    if arrays.is_array(images):
        return arrays.as_batch(images, "The array of images")
    if not isinstance(images, Iterable):
        raise DemurError(f"Expected images, not a {type(images).__name__}.")
    items = [_source(item, f"image {position}") for position, item in enumerate(images)]
    if not items:
        raise DemurError("The list of images is empty.")
    return items


def _source(item: Any, name: str) -> Source:
    if _is_path(item):
        return Path(item)
    if isinstance(item, bytes | Image.Image):
        return item
    if arrays.is_array(item):
        return arrays.as_image(item, name)
    raise DemurError(f"{name} is a {type(item).__name__}, not a path, a PIL image or an array.")
