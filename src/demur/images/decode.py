"""The one decode-and-resize function that training, prediction and the server share."""

import functools
import io
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from demur.base.errors import UnreadableImageError
from demur.images import versions
from demur.images.boxes import Box, Size
from demur.images.depth import Levels
from demur.images.frames import Frame
from demur.images.image_files import Opened, deep_pixels, is_deep, using
from demur.images.sources import Crop, Source, Whole
from demur.images.tiff import TiffImage, check_opacity
from demur.images.video import DeepPixels

# JPEGs decode at 1/2, 1/4 or 1/8 size while both sides stay this many times the target.
DRAFT_MARGIN = 2
AS_BENCHMARKS = "bilinear-crop"  # for experiments; no model has it
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations


class Shown(NamedTuple):
    """A whole image, with the part of it that a model sees."""

    image: Image.Image
    seen: Box


@dataclass(frozen=True)
class Preprocess:
    """How any image becomes the network's uint8 input. Stored in the model file."""

    height: int
    width: int
    resize: str = "squash"
    levels: Levels = field(default_factory=Levels)
    version: int = versions.LATEST
    region: Box | None = None  # the part of the upright image that is judged

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def least_side(self) -> int:
        return DRAFT_MARGIN * max(self.height, self.width)

    @property
    def without_region(self) -> "Preprocess":
        """For pixels that were prepared before, and so are cut already."""
        return replace(self, region=None)

    def __call__(self, source: Source) -> np.ndarray:
        if isinstance(source, np.ndarray):
            source = _in_eight_bits(source, self.levels)
        if self.fits(source):
            return np.asarray(source)
        size = self.width, self.height
        if self.resize == AS_BENCHMARKS:
            return np.asarray(ImageOps.fit(self.upright(source), size, Image.Resampling.BILINEAR))
        image = self._cut(source, self.least_side)
        if self.resize == "crop":
            return np.asarray(ImageOps.fit(image, size, Image.Resampling.BICUBIC))
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC))

    def upright(self, source: Source, longest_side: int | None = None) -> Image.Image:
        """The image, or its region, in its true shape: at full size, or no larger than this."""
        image = self._cut(source, longest_side)
        if longest_side is not None:
            image.thumbnail((longest_side, longest_side))
        return image

    def whole(self, source: Source, longest_side: int | None = None) -> Shown:
        """As `upright`, with all that lies around the region."""
        image, size = _decoded(source, self.levels, self.version, longest_side)
        if longest_side is not None:
            image.thumbnail((longest_side, longest_side))
        x, y, width, height = seen = self._region_in(size, source)
        if self.resize == "crop":
            scale = min(width / self.width, height / self.height)
            across, down = max(1, round(self.width * scale)), max(1, round(self.height * scale))
            seen = Box(x + (width - across) // 2, y + (height - down) // 2, across, down)
        return Shown(image, seen.scaled(size, image.size))

    def fits(self, pixels: object) -> bool:
        """Whether an image, or a batch of them, needs no work."""
        return (
            self.region is None
            and isinstance(pixels, np.ndarray)
            and pixels.dtype == np.uint8
            and pixels.shape[-3:] == self.shape
        )

    def _cut(self, source: Source, least_side: int | None) -> Image.Image:
        image, size = _decoded(source, self.levels, self.version, least_side, self.region)
        region = self._region_in(size, source)
        return image if region.size == size else image.crop(region.scaled(size, image.size).edges)

    def _region_in(self, size: Size, source: Source) -> Box:
        if self.region is None or isinstance(source, Crop):  # a box says itself where to look
            return Box(0, 0, *size)
        if not self.region.lies_in(size):
            raise UnreadableImageError(
                f"it is {size[0]} x {size[1]} pixels, and does not contain the region "
                f"{self.region} (x, y, width, height)"
            )
        return self.region

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"region": self.region and list(self.region)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Preprocess":
        """Releases before 0.2 state no version, and the second has `whole_tiffs`."""
        unstated = versions.WHOLE_TIFFS if stored.get("whole_tiffs") else versions.FIRST
        size, version = (
            (int(stored["height"]), int(stored["width"])),
            stored.get("version", unstated),
        )
        region = Box(*map(int, stored["region"])) if stored.get("region") else None
        levels = Levels.from_dict(stored["levels"])
        return cls(*size, stored["resize"], levels, int(version), region)


class Cutter:
    """Gives sources that decode quickly: boxes that follow each other share one decoded photo."""

    def __init__(self, preprocess: Preprocess) -> None:
        self.preprocess = preprocess
        self.photo: Whole | None = None

    def __call__(self, source: Source) -> Source:
        if not isinstance(source, Crop):
            return source
        if source.photo is not self.photo:
            self.image = self.preprocess.without_region.upright(source.photo)
            self.photo = source.photo
        image = _box_of(self.image, source)
        return Crop(image, Box(0, 0, *image.size))


def _box_of(photo: Image.Image, crop: Crop) -> Image.Image:
    size = f"the image is {photo.width} x {photo.height} pixels"
    if crop.photo_size not in (None, photo.size):
        raise UnreadableImageError(
            "{}, but its boxes were drawn on one of {} x {}".format(size, *crop.photo_size or ())
        )
    if 0 in (inside := crop.box.within(photo.size)).size:
        raise UnreadableImageError(f"the box {crop.box} covers none of it; {size}")
    return photo.crop(inside.edges)


def decode(source: Source, levels: Levels, version: int = versions.LATEST) -> Image.Image:
    """An upright 8-bit sRGB image, with anything transparent laid over white."""
    return _decoded(source, levels, version)[0]


def draft(image: Image.Image, least_side: int, region: Box | None) -> None:
    """Have a JPEG decode smaller, while both sides of it, or of its region, keep this length."""
    shortest = min(region.size if region else image.size)
    side = math.ceil(least_side * min(image.size) / shortest)
    image.draft(None, (side, side))


def _decoded(
    source: Source,
    levels: Levels,
    version: int,
    least_side: int | None = None,
    region: Box | None = None,
) -> tuple[Image.Image, Size]:
    """The image, perhaps as a draft, and its full size."""

    def in_full(image: Image.Image) -> tuple[Image.Image, Size]:
        return image, image.size

    def from_file(image: Opened) -> tuple[Image.Image, Size]:
        if isinstance(image, TiffImage):
            colour, alpha = image.pixels()
            colour = colour if colour.dtype == np.uint8 else levels.to_uint8(colour)
            mask = None if alpha is None else Image.fromarray(alpha)
            return in_full(
                _finished(Image.fromarray(colour), mask, image.profile, image.orientation)
            )
        has_last_band = image.format == "TIFF" and image.mode in ("LA", "RGBA")
        if has_last_band and version >= versions.STRICT and not is_deep(image):
            check_opacity(np.asarray(image.getchannel("A")), 255)
        stored = image.size
        if least_side is not None:
            draft(image, least_side, region)
        if image.size == stored:
            return in_full(_to_rgb(image, levels, is_ours=True))
        size = stored[::-1] if orientation_of(image) in _ON_ITS_SIDE else stored
        return _to_rgb(image, levels, is_ours=True), size

    if isinstance(source, Crop):  # never from a draft, whose size would depend on the other boxes
        return in_full(_box_of(decode(source.photo, levels, version), source))
    if isinstance(source, Frame):
        picture = source.picture()
        if isinstance(picture, TiffImage):
            return from_file(picture)
        if isinstance(picture, DeepPixels) and picture.white:  # for a model without a scale
            levels = replace(levels, integer=levels.integer or (0, picture.white))
        source = picture
    if isinstance(source, np.ndarray):
        return in_full(_to_rgb(Image.fromarray(_in_eight_bits(source, levels)), levels))
    if isinstance(source, Path | bytes):
        return using(source, from_file, version)
    try:
        return in_full(_to_rgb(source, levels))
    except UnreadableImageError:
        raise
    except (OSError, ValueError) as error:
        raise UnreadableImageError(f"it is cut off or damaged ({error})") from error


def _in_eight_bits(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    is_float = pixels.dtype.kind == "f"
    scaled = levels.of_unit_floats if is_float else levels.to_uint8
    if pixels.ndim == 3 and pixels.shape[2] == 4:
        alpha = (pixels[..., 3:] * 255.0).round() if is_float else pixels[..., 3:] >> 8
        return np.concatenate([scaled(pixels[..., :3]), alpha.astype(np.uint8)], axis=2)
    return scaled(pixels)


def _to_rgb(source: Image.Image, levels: Levels, is_ours: bool = False) -> Image.Image:
    if is_deep(source):
        if is_ours or source.mode.startswith(("I", "F")):
            pixels = deep_pixels(source)
        else:  # of 16-bit colour that the caller opened, only the high bytes are to be had
            pixels = np.asarray(source)[..., :3].astype(np.uint16) * 257
        image, alpha = Image.fromarray(levels.to_uint8(pixels)), _deep_alpha(source, pixels)
    else:
        image, alpha = _split_alpha(source)
    # Read after the pixels: loading a TIFF turns it and drops the tag.
    return _finished(image, alpha, source.info.get("icc_profile"), orientation_of(source))


def _finished(
    image: Image.Image, alpha: Image.Image | None, profile: bytes | None, orientation: int
) -> Image.Image:
    image = _to_srgb(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError):
        return 1  # damaged metadata is no reason to lose whole pixels


def _deep_alpha(source: Image.Image, pixels: np.ndarray) -> Image.Image | None:
    if source.mode == "RGBA":
        return source.getchannel("A")
    if "transparency" not in source.info:
        return None
    opaque = np.atleast_3d(pixels != np.asarray(source.info["transparency"])).any(axis=2)
    return Image.fromarray(opaque.astype(np.uint8) * 255)


def _split_alpha(source: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    tiles = getattr(source, "tile", None)
    grey_bits = {"L;2": 2, "L;4": 4}.get(str(tiles[0].args)) if tiles else None
    source.load()
    if not source.has_transparency_data:
        return source, None
    if grey_bits and source.format == "PNG":
        # Pillow scales such pixels to 8 bits but not their transparent value.
        clear = source.info["transparency"]
        clear *= 255 // (2**grey_bits - 1) if clear < 2**grey_bits else 1
        return source, source.point(lambda value: 255 * (value != clear))
    both = source.convert("LA" if source.mode in ("L", "LA", "La") else "RGBA")
    return both.convert(both.mode[:-1]), both.getchannel("A")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode == "P":
        image = image.convert("RGB")
    transform = _colour_transform(profile, image.mode) if profile else None
    return image.convert("RGB") if transform is None else transform.apply(image)


@functools.lru_cache(maxsize=16)
def _colour_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        # Without its one-pixel cache a transform can be shared between threads.
        return ImageCms.buildTransform(embedded, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers, too, ignore a damaged profile or one for another mode
