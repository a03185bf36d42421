"""DATA whose labels and splits do not matter: unknown sets, and what `predict` takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from demur.base.errors import DemurError
from demur.datasets import names, resolve
from demur.datasets.clips import with_clips, with_frames
from demur.datasets.dataset import Dataset
from demur.datasets.layouts import by_boxes, by_table
from demur.datasets.layouts.place import Place
from demur.datasets.options import DEFAULTS, DataOptions
from demur.datasets.readers import benchmarks, folders, in_memory, tables
from demur.datasets.readers.manifest import Manifest
from demur.datasets.readers.npz import read_npz
from demur.datasets.readers.rows import read_rows
from demur.datasets.resolve import Data, SplitName
from demur.images import arrays, versions
from demur.images.sources import path_of


def every_image(data: Data, options: DataOptions = DEFAULTS, split: SplitName = "test") -> Dataset:
    """`split` matters only for a benchmark name."""
    if isinstance(data, Dataset):
        return data
    return with_frames(every_file(data, options, split), options.every)


def every_file(data: Data, options: DataOptions = DEFAULTS, split: SplitName = "test") -> Dataset:
    """As `every_image`, where a file of many frames is one item."""
    if in_memory.is_images_and_labels(data):
        data = data[0]
    if resolve.is_split_dict(data):
        raise DemurError(f"The data has the splits {', '.join(data)}; give one of them.")
    if tables.is_table(data, options):
        return _every_row([tables.table_of(data)], options)
    if not in_memory.is_path(data):
        return Dataset.of("images", in_memory.sources_of(data, options))
    if resolve.is_benchmark(data):
        return benchmarks.open_benchmark(data, split, options.data_root)
    path = resolve.existing(data)
    if path.is_dir() or path.suffix.lower() == ".zip":
        folder, archive = resolve.as_folder(path, options)
        return resolve.named(_below(folder, options), path, archive)
    if path.suffix.lower() == ".npz":
        return read_npz(path, labelled=False)
    if path.suffix.lower() in resolve.TABLE_SUFFIXES:
        return _every_row([tables.read_table(path, options)], options)
    if path.suffix.lower() in resolve.BOX_SUFFIXES:
        return by_boxes.in_file(path, Place(path.parent, options)).every_one()
    return Dataset.of(path.stem, [path], origin=str(path.absolute()))


def named_sets(sets: Data, options: DataOptions = DEFAULTS) -> dict[str, Dataset]:
    """One set, a list of paths, or a dict from names to sets."""
    if isinstance(sets, Mapping):
        return {str(name): every_image(data, options) for name, data in sets.items()}
    is_list = isinstance(sets, list | tuple)
    if not (is_list and all(isinstance(data, str | os.PathLike | Dataset) for data in sets)):
        sets = [sets]
    named: dict[str, Dataset] = {}
    for data in sets:
        dataset = every_image(data, options)
        name = dataset.name if dataset.name not in named else str(data)
        if name in named:
            raise DemurError(f"The unknown set '{name}' is given twice.")
        named[name] = dataset
    return named


def long_name(name: str, dataset: Dataset) -> str:
    """A folder called `test` is better known as `flowers/test`."""
    word = names.split_word(name)
    if name != dataset.name or dataset.origin is None or not (word and word.is_plain):
        return name
    folders_above = [one.name for one in Path(dataset.origin).parents]
    return f"{folders_above[0]}/{name}" if any(folders_above) else name


def prediction_inputs(
    inputs: Data, options: DataOptions = DEFAULTS, version: int = versions.LATEST
) -> Iterator[Dataset]:
    """One image or DATA, or any iterable of them, in order. Give these to `frame_by_frame`."""
    if in_memory.is_one_image(inputs) or in_memory.is_pixels(inputs) or _is_set(inputs, options):
        items: Iterable[Data] = [inputs]
    elif in_memory.is_collection(inputs):
        items = in_memory.images_of(inputs, options)
    else:
        raise DemurError(f"Cannot predict on a {type(inputs).__name__}; give images or paths.")
    for position, item in enumerate(items):
        name = f"input {position}"
        if isinstance(item, Dataset):
            yield item
        elif _is_set(item, options):
            found = every_file(item, options)
            if item is not inputs and tables.is_table(item, options):  # its arrays may be lent
                found = replace(found, items=list(map(in_memory.snapshot, found.items)))
            yield with_clips(found, version)
        elif arrays.is_array(item) and item.ndim == 4:
            yield Dataset.of(name, arrays.as_batch(item, name))
        else:
            yield with_clips(Dataset.of(name, [in_memory.source_of(item, name)]), version)


def _below(folder: Path, options: DataOptions) -> Dataset:
    place = Place(folder, options)
    if boxes := by_boxes.in_folder(place):
        return _counting_the_rest(folder, boxes.every_one())
    of_boxes = by_table.of_boxes(place, by_boxes.files_near(place, tables.SUFFIXES))
    if of_boxes and options.layout in (None, "table", "splits", "splits/table"):
        return _counting_the_rest(folder, _every_row(of_boxes, options))
    has_images = next(folders.image_files(folder), None) is not None
    files = () if has_images else folders.files_below(folder)
    if shards := [tables.read_table(path, options) for path in files if path.suffix == ".parquet"]:
        return _every_row(shards, options)
    return folders.read_unlabelled(folder, folder.name)


def _counting_the_rest(folder: Path, boxes: Dataset) -> Dataset:
    photos = {path_of(source) for source in boxes.items}
    rest = [path for path in folders.image_files(folder) if path not in photos]
    folders.report_left_out(rest, "without a box (--box-format none takes whole images)")
    return boxes


def _every_row(shards: list[tables.Table], options: DataOptions) -> Dataset:
    # --group-column speaks of the labelled data; these tables need not have it.
    options = replace(options, group_column="")
    manifests = [Manifest(table, options) for table in shards]
    return read_rows([(one, one.rows) for one in manifests])


def _is_set(data: Data, options: DataOptions) -> bool:
    if in_memory.is_path(data):
        is_file_of_set = Path(data).suffix.lower() in resolve.SET_SUFFIXES
        return (
            is_file_of_set
            or resolve.is_benchmark(data)
            or (os.path.lexists(data) and Path(data).is_dir())
        )
    is_table = tables.is_table(data, options)
    return is_table or isinstance(data, Dataset) or resolve.is_split_dict(data)
