"""Sets in which each box is an image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import counted
from demur.datasets.clips import group_of
from demur.datasets.coordinates import Sizes, box_of
from demur.datasets.dataset import Dataset
from demur.datasets.labels import is_unlabelled, tidy
from demur.datasets.options import DataOptions
from demur.datasets.readers.annotations import Annotation
from demur.images.sources import Crop, container_of


def read_boxes(data: Path, annotations: Sequence[Annotation], what: str) -> Dataset:
    """Without their labels, photo by photo."""
    of_photo: dict[Path, list[Annotation]] = {}
    for one in annotations:
        of_photo.setdefault(one.photo, []).append(one)
        if (other := of_photo[one.photo][0].file) != one.file:
            raise DemurError(
                f"Both {other} and {one.file} hold boxes of {one.photo}. Keep one, or give one "
                "as the data."
            )
    size_of, crops = Sizes(), []
    for photo, own in of_photo.items():
        scale = (size_of(photo) or (0, 0)) if own[0].is_relative else (1, 1)
        crops += [Crop(photo, box_of(one.edges, scale), one.photo_size) for one in own]
    boxes = f"{len(crops):,} {'box' if len(crops) == 1 else 'boxes'}"
    say(f"{data}: {boxes} on {counted(len(of_photo), 'photo')}, from {what}. Each is an image.")
    return Dataset.of(data.stem, crops, origin=str(data.absolute()))


def read_labelled_boxes(
    data: Path, annotations: Sequence[Annotation], what: str, options: DataOptions
) -> Dataset:
    """Boxes without a label are left out, unless none has one."""
    kept = [one for one in annotations if not is_unlabelled(tidy(one.label), options)]
    if not kept:
        return by_photo(read_boxes(data, annotations, what))
    if count := len(annotations) - len(kept):
        warn(f"Left out {count:,} of the boxes of {data}, without a label (see --unlabelled).")
    order = {photo: rank for rank, photo in enumerate(dict.fromkeys(one.photo for one in kept))}
    kept.sort(key=lambda one: order[one.photo])
    found, labels = read_boxes(data, kept, what), [tidy(one.label) for one in kept]
    return by_photo(Dataset.of(found.name, found.items, labels, origin=found.origin))


def by_photo(dataset: Dataset) -> Dataset:
    """The boxes of one photo, and the frames of one video, become a group if they have none. They
    also come together, so that the file is decoded once."""
    ranks: dict[str, int] = {}
    files, last, group = [], None, ""
    for source in map(dataset.source, range(len(dataset))):
        if (container := container_of(source)) is not last:
            last, group = container, group_of(source)
        files.append(group)
        ranks.setdefault(group, len(ranks))
    own = np.array(files, object)
    groups = own if dataset.groups is None else np.where(dataset.groups == "", own, dataset.groups)
    order = np.argsort([ranks[file] for file in files], kind="stable")
    return replace(replace(dataset, groups=groups).subset(order), origin=dataset.origin)
