"""Sets in which a file of many frames becomes an image for each."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from demur.base.messages import say
from demur.base.progress import progress
from demur.base.text import counted
from demur.datasets.dataset import Dataset
from demur.images import versions
from demur.images.frames import Clip, Frame, clip_of
from demur.images.sources import Part, Source, container_of, part_of


def with_clips(dataset: Dataset, version: int = versions.LATEST) -> Dataset:
    """Each such file as one `Clip`, which `frame_by_frame` then reads."""

    def found(item: Any) -> Any:
        clip = clip_of(item) if isinstance(item, Path | bytes) else None
        return clip if clip and _is_read_whole(clip, version) else item

    if not isinstance(dataset.items, list):  # an array, or a table's own images
        return dataset
    return replace(dataset, items=list(map(found, dataset.items)))


def frame_by_frame(datasets: Iterable[Dataset], every: int) -> Iterator[Dataset]:
    """A video's length is known only at its end, so each frame is a set of its own."""
    for dataset in datasets:
        if not (clips := _clips_in(dataset)):
            yield dataset
            continue
        for is_clip, indices in groupby(range(len(dataset)), clips.__contains__):
            if not is_clip:
                yield replace(dataset.subset(np.fromiter(indices, int)), origin=dataset.origin)
                continue
            for index in indices:
                for frame in clips[index].frames(every):
                    yield replace(Dataset.of(dataset.file(index), [frame]), archive=dataset.archive)


def expected_images(datasets: Iterable[Dataset], every: int) -> int:
    return sum(
        len(dataset) + sum((one.stated_length - 1) // every for one in _clips_in(dataset).values())
        for dataset in datasets
    )


def parts_in(datasets: Iterable[Dataset]) -> list[str]:
    """Which of `frame` and `box` their images have."""
    found = set()
    for dataset in datasets:
        # Other kinds of items are all alike, and may be slow to read.
        for item in dataset.items if isinstance(dataset.items, list) else [dataset.items[0]]:
            part = Part(frame=0) if isinstance(item, Clip) else part_of(item)
            found |= {
                name for name, value in zip(Part._fields, part, strict=True) if value is not None
            }
    return [name for name in Part._fields if name in found]


def with_frames(dataset: Dataset, every: int) -> Dataset:
    """All frames, listed at once. Each has its file's label, and those of one file are a group."""
    if not (clips := _clips_in(with_clips(dataset))):
        return dataset
    items: list[Source] = []
    counts, expected = np.ones(len(dataset), int), sum(c.stated_length for c in clips.values())
    groups = np.full(len(dataset), "", object) if dataset.groups is None else dataset.groups.copy()
    with progress(f"Counting the frames of {dataset.name}", expected // every) as advance:
        for index in range(len(dataset)):
            if index not in clips:
                items.append(dataset.items[dataset.rows[index]])
                continue
            before, groups[index] = len(items), groups[index] or group_of(clips[index])
            for frame in clips[index].frames(every):
                items.append(frame)
                advance(1)
            counts[index] = len(items) - before
    frames = counted(len(items) - len(dataset) + len(clips), "frame")
    fewer = " With --every 10, one in ten is taken." if every == 1 else ""
    say(f"{dataset.name}: {frames} from {counted(len(clips), 'file')}, each file one group.{fewer}")
    labels = None if dataset.labels is None else dataset.labels.repeat(counts)
    rows = np.arange(len(items))
    return replace(dataset, items=items, rows=rows, labels=labels, groups=groups.repeat(counts))


def as_read_by(version: int, dataset: Dataset) -> Dataset:
    """To a model from before 0.2, an animation or a stack is its first picture."""
    if version >= versions.STRICT or not isinstance(dataset.items, list):
        return dataset
    items, is_kept = list(dataset.items), np.ones(len(dataset.items), bool)
    for row, item in enumerate(items):
        if isinstance(item, Frame) and not _is_read_whole(item.clip, version):
            items[row], is_kept[row] = item.clip.file, item.number == 0
    kept = dataset.subset(np.flatnonzero(is_kept[dataset.rows]))
    return replace(kept, items=items, origin=dataset.origin)


def group_of(source: Source | Clip) -> str:
    """The same for all frames or boxes of one file."""
    if isinstance(found := container_of(source), Path):
        return str(found.absolute())
    return hashlib.sha256(found if isinstance(found, bytes) else found.tobytes()).hexdigest()


def _is_read_whole(clip: Clip, version: int) -> bool:
    return clip.is_video or version >= versions.STRICT


def _clips_in(dataset: Dataset) -> dict[int, Clip]:
    if not isinstance(items := dataset.items, list):
        return {}
    own = enumerate(items[row] for row in dataset.rows.tolist())
    return {index: item for index, item in own if isinstance(item, Clip)}
