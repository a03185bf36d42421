"""How well heat maps find the marked pixels of faulty images."""

from pathlib import Path

import numpy as np
from PIL import Image

from demur.base.errors import DemurError, UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.datasets.good_images import mask_of
from demur.images.decode import Preprocess, decode
from demur.images.depth import Levels
from demur.runtime import heat

_EDGES = np.sinh(np.linspace(-5, 5, 4096))  # finest around the values of known images
_LONGEST_SIDE = 1024


class PixelCounts:
    """Histograms of the heat of sound and of faulty pixels, so that memory stays bounded."""

    def __init__(self) -> None:
        self.counts = np.zeros((2, len(_EDGES) + 1))

    def add(self, patches: np.ndarray, is_faulty: np.ndarray, preprocess: Preprocess) -> None:
        height, width = is_faulty.shape
        bins = np.searchsorted(_EDGES, heat.enlarged(patches, (width, height), preprocess))
        for side, rows in enumerate((~is_faulty, is_faulty)):
            self.counts[side] += np.bincount(bins[rows], minlength=len(_EDGES) + 1)

    def __add__(self, other: "PixelCounts") -> "PixelCounts":
        both = PixelCounts()
        both.counts = self.counts + other.counts
        return both

    @property
    def auroc(self) -> float | None:
        sound, faulty = self.counts
        if not (sound.any() and faulty.any()):
            return None
        return float(faulty @ (np.cumsum(sound) - sound / 2) / (sound.sum() * faulty.sum()))


def pixel_counts(
    dataset: Dataset, maps: np.ndarray, preprocess: Preprocess, is_good: bool = False
) -> PixelCounts:
    """Of good images, or of those faulty ones that have a mask."""
    counts = PixelCounts()
    for row, mask in enumerate([None] * len(dataset) if is_good else masks_of(dataset)):
        if is_good or mask is not None:
            image = preprocess.upright(dataset.source(row), _LONGEST_SIDE)
            counts.add(maps[row], faulty_pixels(image, mask), preprocess)
    return counts


def masks_of(dataset: Dataset) -> list[Path | None]:
    sources = map(dataset.source, range(len(dataset)))
    return [mask_of(source) if isinstance(source, Path) else None for source in sources]


def faulty_pixels(image: Image.Image, mask: Path | None) -> np.ndarray:
    """Of the upright image's shape. Without a mask, none."""
    size = image.size
    if mask is None:
        return np.zeros(size[::-1], bool)
    try:
        marks = decode(mask, Levels()).resize(size, Image.Resampling.NEAREST)
    except UnreadableImageError as error:
        raise DemurError(f"Cannot read the mask {mask}: {error}.") from error
    levels = np.asarray(marks).max(axis=2)
    return levels > levels.max() / 2
