"""The DATA of a one-class model: good images, and for testing, faulty ones with their masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError
from demur.base.text import listing
from demur.datasets.dataset import Dataset
from demur.datasets.readers import folders
from demur.datasets.readers.in_memory import is_path
from demur.datasets.sources import Data, Part, open_labelled, open_perhaps_labelled

GOOD = "good"  # the class of images that come without a label


def part_of(data: Data, part: Part) -> Data | None:
    """Its folder for that part, which needs no class folder inside."""
    if not (is_path(data) and Path(data).is_dir()):
        return None
    found = folders.part_folders(folders.subfolders(Path(data))).get(part, [])
    return found[0] if len(found) == 1 else None


def open_good(
    data: Data, part: Part, data_root: str | None = None, group_by_folder: bool = False
) -> Dataset:
    """A flat folder, one class, or that part of the MVTec layout."""
    dataset = open_perhaps_labelled(part_of(data, part) or data, part, data_root, group_by_folder)
    if dataset.labels is None:
        return as_one_class(dataset, GOOD)
    present = [dataset.classes[label] for label in np.unique(dataset.labels)]
    if len(present) == 1:
        return dataset.only_classes(present) if len(dataset.classes) > 1 else dataset
    if group_by_folder:
        groups = np.array(dataset.classes, dtype=object)[dataset.labels]
        return as_one_class(replace(dataset, groups=groups), GOOD)
    raise DemurError(
        f"--one-class takes good images alone, but {dataset.name} has the classes "
        f"{listing(present)}. Give the folder of the good ones. If all are good, and these are "
        "days or batches, add --folds group."
    )


def open_for(name: str, data: Data, part: Part, data_root: str | None = None) -> Dataset:
    """Images for a model of that one class. Any other classes beside it stay as they are."""
    dataset = open_perhaps_labelled(part_of(data, part) or data, part, data_root, classes=[name])
    return dataset if len(dataset.classes) > 1 else as_one_class(dataset, name)


def open_to_test(classes: Sequence[str], data: Data, data_root: str | None = None) -> Dataset:
    """The known set for a model of these classes, whether one or several."""
    if len(classes) == 1:
        return open_for(classes[0], data, "test", data_root)
    return open_labelled(data, "test", data_root, classes=classes)


def as_one_class(dataset: Dataset, name: str) -> Dataset:
    return replace(dataset, labels=np.zeros(len(dataset), np.int64), classes=(name,))


def mask_of(image: Path) -> Path | None:
    """For ROOT/test/KIND/NAME.jpg, ROOT/ground_truth/KIND/NAME_mask.png or NAME.png."""
    parents = image.absolute().parents
    if len(parents) < 3:
        return None
    folder = parents[2] / "ground_truth" / parents[0].name
    names = (
        f"{image.stem}{mark}.{kind}" for mark in ("_mask", "") for kind in ("png", "bmp", "tif")
    )
    return next((folder / name for name in names if (folder / name).is_file()), None)
