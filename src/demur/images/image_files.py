"""Opening image files: formats, limits, and a plain reason when it fails."""

import functools
import io
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from PIL import Image

from demur.base.errors import (
    DemurError,
    ImageTooLargeError,
    OutOfMemoryError,
    UnreadableImageError,
    install_hint,
)
from demur.images import repair, tiff, versions
from demur.images.depth import low_byte_mode

MAX_PIXELS = 300_000_000
_PILLOWS_USUAL_LIMIT = 89_478_485
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp tif tiff webp gif avif heic heif hif pgm ppm".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "mp4 m4v mov 3gp avi mkv webm wmv flv mpg mpeg mts m2ts ogv mxf y4m h264 h265 "  # noqa: SIM905
    "hevc mjpeg mjpg".split()
)
# An iPhone saves a few seconds of motion beside each photo, under the same name.
_OF_LIVE_PHOTOS = (".HEIC", ".heic", ".JPG", ".jpg", ".JPEG", ".jpeg")
_INDEX_BYTES = 2**17  # holds that of a few seconds of video
_VIDEO_SIGNATURE = re.compile(
    rb"....ftyp(iso|mp4|avc1|qt  |M4V)|RIFF....AVI |\x1aE\xdf\xa3|G@[\0\x11]", re.DOTALL
)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM")
# The further pictures of a JPEG are previews, gain maps and depth maps. A TIFF has its own check.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF", "HEIF")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", *tiff.SIGNATURES)
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_OTHER_FORMATS = {
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL |\xff\x0a",
    "12-bit JPEG": rb"\xff\xd8.*\xff[\xc1\xc2]\0[\x0b\x11]\x0c",
    "16-bit JPEG": rb"\xff\xd8.*\xff\xc3\0[\x0b\x11][\x09-\x10]",
    "DICOM": rb".{128}DICM",
    "OpenEXR": rb"v/1\x01",
    "FITS": rb"SIMPLE  =",
    "Photoshop": rb"8BPS",
    "PDF": rb"%PDF",
    "SVG": rb"[^\0]*<svg",
    "NumPy": rb"\x93NUMPY",
}
_NO_MEMORY = re.compile("out of memory|allocat(e memory|ion (error|failed))|error -9$", re.I)

T = TypeVar("T")
File = Path | bytes
Opened = Image.Image | tiff.TiffImage
_lifting_limit = threading.RLock()


def looks_like_image(path: Path) -> bool:
    """Or a video. By its name, so that a broken `.jpg` is reported, or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix == ".mov" and _is_motion_of_photo(path):
        return False
    if suffix in SUFFIXES or suffix in VIDEO_SUFFIXES or (suffix == ".ts" and is_video(path)):
        return True
    start = _first_bytes(path)
    return (
        start.startswith(_SIGNATURES)
        or start[8:12] in (b"WEBP", b"avif", *_HEIF_BRANDS)
        or (start.startswith(b"BM") and start[6:10] == b"\0\0\0\0")
    )


def _is_motion_of_photo(path: Path) -> bool:
    """Of a phone's live photo. A camera may as well put a JPEG beside each of its recordings."""
    if not (any(path.with_suffix(one).exists() for one in _OF_LIVE_PHOTOS) and _first_bytes(path)):
        return False
    with path.open("rb") as file:  # the index is at the start or at the end
        start = file.read(_INDEX_BYTES)
        file.seek(max(0, path.stat().st_size - _INDEX_BYTES))
        return b"com.apple.quicktime.content.identifier" in start + file.read()


def is_video(file: File) -> bool:
    is_named = isinstance(file, Path) and file.suffix.lower() in VIDEO_SUFFIXES and file.is_file()
    return is_named or bool(_VIDEO_SIGNATURE.match(_first_bytes(file)))


def using(
    file: File,
    work: Callable[[Opened], T],
    version: int = versions.LATEST,
    max_pixels: int = MAX_PIXELS,
) -> T:
    """Do the work on the opened file, or on a mended copy if it is sound but Pillow refuses it."""
    try:
        with opened(file, version, max_pixels) as image:
            return work(image)
    except ImageTooLargeError:
        raise
    except UnreadableImageError:
        if not _first_bytes(file).startswith(repair.SIGNATURES):
            raise
        with naming_the_fault(file, max_pixels):
            copy = repair.mended(file if isinstance(file, bytes) else file.read_bytes())
        if copy is None:
            raise
    with opened(copy.content, version, max_pixels) as image:
        if copy.profile and isinstance(image, Image.Image):
            image.info["icc_profile"] = copy.profile
        return work(image)


@contextmanager
def opened(file: File, version: int, max_pixels: int) -> Iterator[Opened]:
    """The file's picture, not yet decoded. Any fault inside becomes UnreadableImageError."""
    with naming_the_fault(file, max_pixels), ExitStack() as stack:
        if isinstance(file, Path) and file.exists() and not file.is_file():
            raise UnreadableImageError("it is not a regular file")
        stream = stack.enter_context(_stream_of(file))
        start = stream.read(16)
        image: Opened | None = _identified(stream, start)
        if start.startswith(tiff.SIGNATURES):
            image = tiff.best_reader(stack.enter_context(_stream_of(file)), image, version)
        if image is None:
            raise UnreadableImageError(_what_it_is(_first_bytes(file, 4096)))
        check_size(image, max_pixels)
        if isinstance(image, Image.Image):
            stack.enter_context(image)
            if image.format == "TIFF" and image.width * image.height > _PILLOWS_USUAL_LIMIT:
                stack.enter_context(_lifted_limit())  # Pillow checks it again as it loads
            if version >= versions.STRICT and image.format in _ANIMATED:
                _check_frames(image)
        yield image


@contextmanager
def opened_for_frames(
    file: File,
) -> Iterator[Image.Image | list[Callable[[], Opened] | str] | None]:
    """What may be an animation; or what reads each frame of a TIFF; or None."""
    if not (start := _first_bytes(file, 16)):
        yield None
        return
    with naming_the_fault(file), _stream_of(file) as stream:
        if start.startswith(tiff.SIGNATURES):
            yield tiff.frames_of(stream, check_size)
        else:
            image = _identified(stream, start)
            yield image if image is not None and image.format in _ANIMATED else None


def check_size(image: Opened, max_pixels: int = MAX_PIXELS) -> None:
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError


def _check_frames(image: Image.Image) -> None:
    if (frames := getattr(image, "n_frames", 1)) > 1:
        raise UnreadableImageError(
            f"it holds {frames} frames, and one answer cannot stand for them all; give each frame "
            "as an image"
        )


@contextmanager
def naming_the_fault(file: File, max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    try:
        yield
    except DemurError:
        raise
    except Image.DecompressionBombError as error:
        message = f"it is larger than the limit of {max_pixels / 1e6:g} megapixels"
        raise ImageTooLargeError(message) from error
    except Exception as error:  # decoders raise nearly every type on damaged input
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            name = file if isinstance(file, Path) else "an image"
            raise OutOfMemoryError(
                f"The machine ran out of memory while decoding {name}. Free some memory, or "
                "make the largest images smaller."
            ) from error
        cause = getattr(error, "strerror", None) or f"it is cut off or damaged ({error})"
        raise UnreadableImageError(cause) from error


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or bool(_low_byte_tiles(image))


def deep_pixels(image: Image.Image) -> np.ndarray:
    """All the bits of an image that `is_deep`, without alpha."""
    tiles = _low_byte_tiles(image)
    if not tiles:
        return np.asarray(image)
    stream = image.fp  # type: ignore[attr-defined]
    stream.seek(0)
    content = stream.read()
    high = np.asarray(image)[..., :3].astype(np.uint16)
    again = _identified(io.BytesIO(content), content[:16])
    again.tile = tiles  # type: ignore[union-attr]
    return high << 8 | np.asarray(again)[..., :3]


def _low_byte_tiles(image: Image.Image) -> list[tuple[object, ...]]:
    tiles = []
    for tile in getattr(image, "tile", ()):
        raw_mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        mode = low_byte_mode(str(raw_mode))
        if mode is None:
            return []
        tiles.append(tile._replace(args=(mode, *rest) if rest else mode))
    return tiles


def _stream_of(file: File) -> IO[bytes]:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def _identified(stream: IO[bytes], start: bytes) -> Image.Image | None:
    """`Image.open` without Pillow's limit, which is the host's and refuses a large phone photo."""
    for name, (open_as, accepts) in _readers().items():
        if accepts(start) is True:
            stream.seek(0)
            # A TIFF that Pillow cannot open gets another reader.
            refusals = (OSError, ValueError) if name == "TIFF" else ()
            with suppress(SyntaxError, IndexError, TypeError, struct.error, *refusals):
                with suppress(Image.DecompressionBombError, Image.DecompressionBombWarning):
                    return open_as(stream, "")
                stream.seek(0)  # some readers check the limit themselves
                with _lifted_limit():
                    return open_as(stream, "")
    return None


@contextmanager
def _lifted_limit() -> Iterator[None]:
    """For as short as can be, since it guards the host's other threads too."""
    with _lifting_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@functools.cache
def _readers() -> dict[str, tuple[Callable[..., Any], Any]]:
    Image.init()
    readers: dict[str, Any] = {name: Image.OPEN[name] for name in _FORMATS if name in Image.OPEN}
    with suppress(ImportError):
        from pillow_heif import HeifImageFile, is_supported

        readers["HEIF"] = HeifImageFile, is_supported
    return readers


def _first_bytes(file: File, count: int = 64) -> bytes:
    if isinstance(file, bytes):
        return file[:count]
    if not (file.is_file() and os.access(file, os.R_OK)):
        return b""
    with file.open("rb") as stream:
        return stream.read(count)


def _what_it_is(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the image; run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, not an image; the download may have failed"
    if start[8:12] in _HEIF_BRANDS and "HEIF" not in _readers():
        return f"HEIC needs the 'heic' extra; {install_hint('heic')}"
    if _VIDEO_SIGNATURE.match(start):
        return "it is a video, and one answer cannot stand for it; give each frame as an image"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            return f"demur does not read {name} files; save it as PNG or TIFF"
    if start.startswith(_SIGNATURES):
        return "it is cut off or damaged (its header cannot be read)"
    return "it is not a JPEG, PNG, BMP, TIFF, WebP, GIF, AVIF or HEIC image"
