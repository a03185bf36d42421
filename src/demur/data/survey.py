"""A look at the training images before they are decoded: their sizes and their depth."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.base.progress import progress
from demur.data.dataset import Dataset
from demur.data.decode import Source
from demur.data.depth import Levels, extremes_of
from demur.data.image_files import deep_pixels, is_deep, opened
from demur.data.streaming import ahead, chunks

Look = tuple[tuple[int, int], np.ndarray | None]


@dataclass(frozen=True)
class ImageStats:
    height: int  # the commonest size if most images have it; else a square of the median side
    width: int
    levels: Levels

    @property
    def side(self) -> int:
        return max(self.height, self.width)


def survey(dataset: Dataset) -> ImageStats:
    items = dataset.items
    if isinstance(items, np.ndarray) and items.dtype == np.uint8:
        return ImageStats(items.shape[1], items.shape[2], Levels())
    sizes: Counter[tuple[int, int]] = Counter()
    extremes = []
    sources = chunks(map(dataset.source, range(len(dataset))), 64)
    with progress("Looking at the images", len(dataset)) as advance:
        for looks in ahead(lambda chunk: [_look(source) for source in chunk], sources):
            for size, pair in filter(None, looks):
                sizes[size] += 1
                extremes += [] if pair is None else [pair]
            advance(len(looks))
    if not sizes:
        return ImageStats(32, 32, Levels())  # decoding will name each unreadable file
    (height, width), count = sizes.most_common(1)[0]
    if count < 0.8 * sizes.total():
        height = width = int(np.median([max(size) for size in sizes.elements()]))
    return ImageStats(height, width, Levels.of(extremes))


def _look(source: Source) -> Look | None:
    try:
        if isinstance(source, np.ndarray):
            colour = source[..., :3] if source.ndim == 3 else source
            deep = None if source.dtype == np.uint8 else extremes_of(colour)
            return (source.shape[0], source.shape[1]), deep
        if isinstance(source, Path | bytes):
            with opened(source) as image:
                deep = extremes_of(deep_pixels(image, source)) if is_deep(image) else None
                return (image.height, image.width), deep
        deep = extremes_of(np.asarray(source)) if source.mode.startswith(("I", "F")) else None
        return (source.height, source.width), deep
    except UnreadableImageError:
        return None
