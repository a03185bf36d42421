"""TIFFs that Pillow misreads or refuses: bands, planes, channels as pages, and wide numbers."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import IO, Any, cast

import numpy as np
from PIL import Image

from demur.base.errors import UnreadableImageError, install_hint
from demur.images import versions

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Values of the tags PhotometricInterpretation, ExtraSamples and SampleFormat.
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED, _ALPHA = 1, 2
_UNSIGNED = 1
_JPEG_COMPRESSIONS = (6, 7)
_WEBP_COMPRESSION = 50001  # Pillow opens it, but is built without the decoder


def best_reader(
    stream: IO[bytes], by_pillow: Any, version: int
) -> "Image.Image | TiffImage | None":
    """Pillow's image if that is the right picture."""
    import tifffile

    try:
        image = TiffImage(tifffile.TiffFile(stream), version >= versions.STRICT)
    except MemoryError:
        raise
    except Exception:  # a header that only Pillow, or nobody, can make sense of
        return by_pillow
    suits_pillow = by_pillow is not None and not image.garbled_by_pillow
    if suits_pillow and version < versions.WHOLE_TIFFS:
        return by_pillow
    image.check_pages()
    if suits_pillow and not image.misread_by_pillow:
        return by_pillow
    image.check_samples()
    return image


def frames_of(
    stream: IO[bytes], check: Callable[["TiffImage"], None]
) -> list[Callable[[], Any] | str]:
    """What reads each picture, in the file's order: over time, then depth. Channels are one."""
    import tifffile

    def read(image: TiffImage, pages: list[int]) -> TiffImage:
        check(image)
        image.check_samples()
        return image.of_pages(pages)

    file = tifffile.TiffFile(stream)
    images = [TiffImage(file, True, one) for one in TiffImage(file, True).pictures]
    frames: list[Callable[[], Any] | str] = [
        partial(read, image, pages) for image in images for pages in image.frames
    ]
    stream.seek(cast(int, file.pages.next_page_offset))
    points_on = any(stream.read(file.tiff.offsetsize))
    return frames + ["the file is cut off here"] * (points_on and len(frames) > 1)


def check_opacity(opacity: np.ndarray, full: float) -> None:
    """GDAL marks any fourth band as alpha, such as the near infrared of an aerial photo."""
    if opacity.max() < 0.99 * full and np.ptp(opacity) > 0:
        raise UnreadableImageError(
            "its last band is marked as alpha but is nowhere opaque, so it may be a "
            "measurement; save the bands that matter"
        )


def _is_preview(page: Any, of: Any) -> bool:
    """A thumbnail or a level of a pyramid: marked as one, or at most half as large each way."""
    halved = 2 * page.imagewidth <= of.imagewidth + 1 and 2 * page.imagelength <= of.imagelength + 1
    return page is not of and (page.is_reduced or halved)


class TiffImage:
    """The picture of a TIFF, not yet decoded. Unless `is_strict`, its first stands for the file."""

    def __init__(self, file: Any, is_strict: bool, series: Any = None) -> None:
        pictures = [one for one in file.series if not one.keyframe.is_mask]
        largest = max(pictures, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)
        if series is None:
            series = largest if is_strict else file.series[0]
        self.series, self.is_strict = series, is_strict
        self._frame: np.ndarray | None = None
        self.is_first = self.series is file.series[0]
        self.page = page = self.series.keyframe
        self.width, self.height = int(page.imagewidth), int(page.imagelength)
        self.profile = page.tags.valueof("InterColorProfile")
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.is_big_endian = file.byteorder == ">"
        self.bits = int(np.max(page.bitspersample))
        self.is_deep = self.bits > 8 or page.sampleformat != _UNSIGNED

        sizes = dict(zip(self.series.axes, self.series.shape, strict=True))
        self.channel_pages = sizes.get("C", 1) if page.samplesperpixel == 1 else 1
        if is_strict:
            pictures = [one for one in pictures if not _is_preview(one.keyframe, page)]
        else:
            pictures = [one for one in pictures if one.keyframe.shape == page.shape]
        self.pictures = pictures
        self.pages = sum(one.size // math.prod(one.keyframe.shape) for one in pictures)
        self.is_stack = sizes.get("Z", 1) * sizes.get("T", 1) > 1

        self.has_alpha = bool({_PREMULTIPLIED, _ALPHA} & set(page.extrasamples[-1:]))
        self.bands = page.samplesperpixel * self.channel_pages - self.has_alpha
        self.is_grey = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK)
        self.checks_fourth_band = is_strict and page.photometric == _RGB and self.bands == 4

    @property
    def frames(self) -> list[list[int]]:
        """The pages of each frame of its series."""
        pages, sizes = np.arange(self.series.size // self.page.size), self.series.shape
        inner = math.prod(sizes[self.series.axes.find("C") + 1 :]) // self.page.size
        by_channel = pages.reshape(-1, self.channel_pages, inner if self.channel_pages > 1 else 1)
        return by_channel.swapaxes(1, 2).reshape(-1, self.channel_pages).tolist()

    def of_pages(self, pages: list[int]) -> "TiffImage":
        """One frame, whose samples are read now, so that the file may be closed."""
        series, page, frame = self.series, self.page, copy.copy(self)

        def samples(index: int) -> np.ndarray:
            if not series.is_truncated:
                return self._samples_of(series[index], page.axes)
            # ImageJ describes only the first page of a large stack; the others follow it.
            file = series.parent
            file.filehandle.seek(series.dataoffset + index * page.nbytes)
            array = file.filehandle.read_array(file.byteorder + page.dtype.char, page.size)
            return self._arranged(array.reshape(page.shape), page.axes)

        frame._frame = np.concatenate(list(map(samples, pages)), axis=2)
        return frame

    @property
    def garbled_by_pillow(self) -> bool:
        page = self.page
        is_planar = page.samplesperpixel > 1 and page.planarconfig == 2
        is_unsigned = page.sampleformat == _UNSIGNED
        # libtiff has already swapped these bytes when Pillow swaps them.
        swapped_twice = self.is_big_endian and page.compression != 1 and not is_unsigned
        return (
            (self.is_deep and is_planar) or swapped_twice or page.compression == _WEBP_COMPRESSION
        )

    @property
    def misread_by_pillow(self) -> bool:
        page = self.page
        return (
            self.channel_pages > 1
            or self.checks_fourth_band
            or not self.is_first
            or self.bands > (1 if self.is_grey else 4)
            or (self.is_deep and page.photometric in (_MIN_IS_WHITE, _PALETTE))
            or (self.is_deep and page.photometric == _RGB and self.has_alpha and self._has_codec)
            or page.dtype in (np.int8, np.uint32)
        )

    @property
    def _has_codec(self) -> bool:
        from tifffile import TIFF

        page = self.page
        return page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS

    def check_pages(self) -> None:
        if self.pages > self.channel_pages and (self.is_strict or self.is_deep or self.is_stack):
            raise UnreadableImageError(
                f"it is a stack of {self.pages} pages or frames that are not marked as the "
                "channels of one picture; give each as an image, or a projection"
            )

    def check_samples(self) -> None:
        page = self.page
        if self.bands > (4 if page.photometric == _RGB else 3) and page.photometric != _CMYK:
            raise self._too_many_bands()
        is_jpeg_colour = page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS
        is_known = self.is_grey or is_jpeg_colour or page.photometric in (_RGB, _PALETTE)
        if not is_known or page.dtype is None or page.dtype.kind not in "biuf":
            raise UnreadableImageError(
                f"demur does not read {self.bits}-bit {_name(page.photometric)} samples of type "
                f"{page.dtype} in this layout; save it as grey or RGB"
            )
        if not self._has_codec:
            raise self._needs_codec()

    def pixels(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The colour, HW or HW3 in the file's own type, and any opacity as uint8."""
        samples, page = self._samples(), self.page
        full = 1.0 if samples.dtype.kind == "f" else 2**self.bits - 1
        if self.checks_fourth_band:
            is_padding = np.ptp(samples[..., 3]) == 0 and samples[0, 0, 3] in (0, full)
            if not is_padding:
                raise self._too_many_bands()
        colour, opacity = samples[..., : min(3, self.bands)], None
        if self.has_alpha:
            opacity = (samples[..., -1] / np.float32(full)).clip(0, 1)
            if self.is_deep or self.is_strict:
                check_opacity(opacity, 1)
            if page.extrasamples[-1] == _PREMULTIPLIED:
                plain = colour / np.maximum(opacity, 1e-6)[..., None]
                colour = plain.clip(None, full).astype(colour.dtype)
        if page.photometric == _PALETTE and self.channel_pages == 1:
            colour = (page.colormap.T >> 8).astype(np.uint8)[colour[..., 0]]
        elif page.photometric == _MIN_IS_WHITE:
            colour = ~colour if colour.dtype.kind == "i" else full - colour
        if self.bits < 8 and page.photometric != _PALETTE:
            colour = (colour * (255 / full)).round().astype(np.uint8)
        if colour.shape[2] == 2:  # red and green, as microscopy programs show two channels
            colour = np.dstack([colour, np.full_like(colour[..., 0], colour.min())])
        alpha = None if opacity is None else (opacity * 255).round().astype(np.uint8)
        return (colour[..., 0] if colour.shape[2] == 1 else colour), alpha

    def _samples(self) -> np.ndarray:
        source = self.series if self.channel_pages > 1 else self.page
        return self._samples_of(source, source.axes) if self._frame is None else self._frame

    def _samples_of(self, source: Any, axes: str) -> np.ndarray:
        try:
            return self._arranged(source.asarray(maxworkers=1), axes)
        except (ImportError, NotImplementedError) as error:
            raise self._needs_codec() from error

    def _arranged(self, array: np.ndarray, axes: str) -> np.ndarray:
        """Height x width x samples."""
        array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
        array = array.reshape(self.height, self.width, -1)[..., : self.bands + self.has_alpha]
        return array.astype(np.uint8) if array.dtype == bool else array

    def _too_many_bands(self) -> UnreadableImageError:
        return UnreadableImageError(
            f"it has {self.bands} bands or channels, and demur takes up to 3; save those that "
            "matter"
        )

    def _needs_codec(self) -> UnreadableImageError:
        return UnreadableImageError(
            f"its {self.bits}-bit samples with compression {_name(self.page.compression)} need "
            f"the 'tiff' extra; {install_hint('tiff')}"
        )


def _name(value: Any) -> str:
    return str(getattr(value, "name", value))
