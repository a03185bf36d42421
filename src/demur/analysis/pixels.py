"""How well heat maps find the marked pixels of faulty images."""

import numpy as np

from demur.datasets.dataset import Dataset
from demur.datasets.ground_truth import masks_of
from demur.images.decode import Preprocess
from demur.runtime import heat

_EDGES = np.sinh(np.linspace(-5, 5, 4096))  # finest around the values of known images
_LONGEST_SIDE = 1024


class PixelCounts:
    """Histograms of the heat of sound and of faulty pixels, so that memory stays bounded."""

    def __init__(self) -> None:
        self.counts = np.zeros((2, len(_EDGES) + 1))

    def add(self, values: np.ndarray, is_faulty: np.ndarray) -> None:
        bins = np.searchsorted(_EDGES, values)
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
            shown = preprocess.whole(dataset.source(row), _LONGEST_SIDE)
            size = shown.image.size
            is_faulty = mask.marked(size) if mask else np.zeros(size[::-1], bool)
            # Around a region all is cold, which would flatter the figure.
            left, top, right, bottom = shown.seen.edges if preprocess.region else (0, 0, *size)
            judged = np.s_[top:bottom, left:right]
            counts.add(heat.enlarged(maps[row], shown)[judged], is_faulty[judged])
    return counts
