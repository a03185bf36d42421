"""A look at the training images before they are decoded: their sizes and their depth."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.messages import say, warn
from demur.base.progress import progress
from demur.datasets.dataset import Dataset
from demur.datasets.streaming import ahead, chunks
from demur.images import versions
from demur.images.boxes import Box, Size
from demur.images.decode import decode, orientation_of
from demur.images.depth import Levels, Range, Spread
from demur.images.frames import Frame
from demur.images.image_files import Opened, deep_pixels, is_deep, using
from demur.images.sources import Crop, Source, Whole, path_of, whole_of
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
    if region and len(dataset) and isinstance(dataset.source(0), Crop):
        raise DemurError(f"{dataset.name} has boxes, which say where to look. Leave --region out.")
    stats = _of_whole_images(dataset, version)
    if region is None:
        return stats
    return ImageStats(region.height, region.width, stats.levels, (region.height, region.width))


def _of_whole_images(dataset: Dataset, version: int) -> ImageStats:
    items = dataset.items
    if isinstance(items, np.ndarray) and items.dtype != np.uint16:
        return ImageStats(items.shape[1], items.shape[2], Levels())
    sizes: Counter[tuple[int, int]] = Counter()
    upright: list[tuple[int, int]] = []
    spreads: list[Spread] = []
    with progress("Looking at the images", len(dataset)) as advance:
        for looks in ahead(partial(_looks, dataset, version, {}), chunks(range(len(dataset)), 64)):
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


def upright_size(source: Whole) -> Size:
    """From the header, where that tells."""

    def of_header(image: Opened) -> Size:
        is_turned = image.orientation > 4 if isinstance(image, TiffImage) else _is_turned(image)
        return (image.height, image.width) if is_turned else (image.width, image.height)

    if isinstance(source, Path | bytes):
        return using(source, of_header)
    return decode(source, Levels()).size


def _looks(
    dataset: Dataset, version: int, of_files: dict[object, _Look | None], indices: list[int]
) -> list[_Look | None]:
    """One look stands for all boxes of a photo, and for all frames of a file unless it is deep."""

    def look(source: Source) -> _Look | None:
        whole = whole_of(source)
        file = whole.clip if isinstance(whole, Frame) else path_of(source)
        found = of_files.get(file)
        if found is None or (found.spread and isinstance(whole, Frame)):
            found = _look(whole, version)
            if file is not None and source is not file:
                of_files[file] = found
        if found and isinstance(source, Crop):
            return _Look((source.box.height, source.box.width), found.spread)
        return found

    return [look(dataset.source(index)) for index in indices]


def _look(whole: Whole, version: int) -> _Look | None:
    try:
        source = whole.picture() if isinstance(whole, Frame) else whole
        if isinstance(source, TiffImage):
            return _look_at_file(source)
        if isinstance(source, np.ndarray):
            colour = source[..., :3] if source.ndim == 3 else source
            spread = Spread.of(colour) if source.dtype == np.uint16 else None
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
    spread = Spread.of(deep_pixels(image)) if is_deep(image) else None
    return _Look(size, spread, _is_turned(image))


def _is_turned(image: Image.Image) -> bool:
    """Pillow would decode a whole PNG to look for a tag, and gives a TIFF's size upright."""
    is_untagged = image.format == "PNG" and "exif" not in image.info
    return not is_untagged and image.format != "TIFF" and orientation_of(image) > 4
