"""A look at the training images before they are decoded: their sizes and their depth."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.base.messages import say, warn
from demur.base.progress import progress
from demur.datasets.dataset import Dataset
from demur.datasets.streaming import ahead, chunks
from demur.images import versions
from demur.images.boxes import Box
from demur.images.decode import Source, orientation_of
from demur.images.depth import Levels, Range, Spread
from demur.images.image_files import Opened, deep_pixels, is_deep, using
from demur.images.tiff import TiffImage


class _Look(NamedTuple):
    size: tuple[int, int]
    spread: Spread | None  # of a deep image
    is_turned: bool = False  # it is stored on its side


@dataclass(frozen=True)
class ImageStats:
    height: int  # the commonest size if most images have it; else a square of the median side
    width: int
    levels: Levels
    upright: tuple[float, float] | None = None  # the median height and width, as they are shown

    @property
    def side(self) -> int:
        return max(self.height, self.width)


def survey(
    dataset: Dataset, version: int = versions.LATEST, region: Box | None = None
) -> ImageStats:
    """With a region, the sizes are its own."""
    stats = _of_whole_images(dataset, version)
    if region is None:
        return stats
    return ImageStats(region.height, region.width, stats.levels, (region.height, region.width))


def _of_whole_images(dataset: Dataset, version: int) -> ImageStats:
    items = dataset.items
    if isinstance(items, np.ndarray) and items.dtype == np.uint8:
        return ImageStats(items.shape[1], items.shape[2], Levels())
    sizes: Counter[tuple[int, int]] = Counter()
    upright: list[tuple[int, int]] = []
    spreads: list[Spread] = []
    with progress("Looking at the images", len(dataset)) as advance:
        for looks in ahead(partial(_looks, dataset, version), chunks(range(len(dataset)), 64)):
            for look in looks:
                if look is not None:
                    sizes[look.size] += 1
                    upright.append(look.size[::-1] if look.is_turned else look.size)
                    spreads += [look.spread] if look.spread else []
            advance(len(looks))
    if not sizes:
        return ImageStats(32, 32, Levels())  # decoding will name each unreadable file
    (height, width), count = sizes.most_common(1)[0]
    if count < 0.8 * sizes.total():
        height = width = int(np.median([max(size) for size in sizes.elements()]))
    levels = Levels.of(spreads, version)
    _describe_scale(levels.integer, [one for one in spreads if not one.is_float])
    _describe_scale(levels.floating, [one for one in spreads if one.is_float])
    return ImageStats(height, width, levels, tuple(np.median(upright, axis=0).tolist()))


def _describe_scale(scale: Range | None, spreads: list[Spread]) -> None:
    if scale is None:
        return
    black, white = scale
    say(f"Deep pixels are scaled so that {black:g} is black and {white:g} white.")
    slack = 0.02 * (white - black)
    if clipped := [s for s in spreads if s.lowest < black - slack or s.highest > white + slack]:
        lowest, highest = min(s.lowest for s in clipped), max(s.highest for s in clipped)
        warn(
            f"{len(clipped)} images hold stray values ({lowest:g} to {highest:g}), which are "
            f"clipped to the range of the rest, {black:g} to {white:g}."
        )


def _looks(dataset: Dataset, version: int, indices: list[int]) -> list[_Look | None]:
    return [_look(dataset.source(index), version) for index in indices]


def _look(source: Source, version: int) -> _Look | None:
    try:
        if isinstance(source, np.ndarray):
            colour = source[..., :3] if source.ndim == 3 else source
            spread = None if source.dtype == np.uint8 else Spread.of(colour)
            return _Look((source.shape[0], source.shape[1]), spread)
        if isinstance(source, Path | bytes):
            return using(source, _look_at_file, version)
        spread = Spread.of(np.asarray(source)) if source.mode.startswith(("I", "F")) else None
        return _Look((source.height, source.width), spread)
    except UnreadableImageError:
        return None


def _look_at_file(image: Opened) -> _Look:
    size = image.height, image.width
    if isinstance(image, TiffImage):
        colour = image.pixels()[0]
        spread = None if colour.dtype == np.uint8 else Spread.of(colour)
        return _Look(size, spread, image.orientation > 4)
    # A PNG would have to be decoded to find its tag, and a TIFF's size is upright already.
    is_turned = image.format not in ("PNG", "TIFF") and orientation_of(image) > 4
    spread = Spread.of(deep_pixels(image)) if is_deep(image) else None
    return _Look(size, spread, is_turned)
