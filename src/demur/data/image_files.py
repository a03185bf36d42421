"""Opening image files: formats, limits, and a plain reason when it fails."""

import functools
import io
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from demur.base.errors import DemurError, ImageTooLargeError, UnreadableImageError, install_hint
from demur.data.depth import low_byte_mode

MAX_PIXELS = 300_000_000
_PILLOWS_USUAL_LIMIT = 89_478_485
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp tif tiff webp gif avif heic heif hif pgm ppm".split()  # noqa: SIM905
)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "PPM")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")

File = Path | bytes
_lifting_limit = threading.RLock()


def looks_like_image(path: Path) -> bool:
    """By its name, so that a broken `.jpg` is reported, or else by its first bytes."""
    if path.suffix.lower() in SUFFIXES:
        return True
    start = _first_bytes(path)
    return (
        start.startswith(_SIGNATURES)
        or start[8:12] in (b"WEBP", b"avif", *_HEIF_BRANDS)
        or (start.startswith(b"BM") and start[6:10] == b"\0\0\0\0")
    )


@contextmanager
def opened(file: File, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    """The file's first frame, not yet decoded. Any fault inside becomes UnreadableImageError."""
    try:
        if isinstance(file, Path) and file.exists() and not file.is_file():
            raise UnreadableImageError("it is not a regular file")
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            image = _identified(stream)
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            with image, _allowing(image):
                yield image
    except DemurError:
        raise
    except Image.DecompressionBombError as error:
        message = f"it is larger than the limit of {max_pixels / 1e6:g} megapixels"
        raise ImageTooLargeError(message) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(_what_it_is(_first_bytes(file))) from error
    except Exception as error:  # decoders raise nearly every type on damaged input
        cause = getattr(error, "strerror", None) or f"it is cut off or damaged ({error})"
        raise UnreadableImageError(cause) from error


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or bool(_low_byte_tiles(image))


def deep_pixels(image: Image.Image, file: File | None) -> np.ndarray:
    """All the bits of an image that `is_deep`, without alpha."""
    tiles = _low_byte_tiles(image)
    if not tiles:
        return np.asarray(image)
    high = np.asarray(image)[..., :3].astype(np.uint16)
    if file is None:
        return high * 257
    with opened(file) as again:
        again.tile = tiles  # type: ignore[attr-defined]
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


def _identified(stream: IO[bytes]) -> Image.Image:
    """`Image.open` without Pillow's limit, which is the host's and refuses a large phone photo."""
    start = stream.read(16)
    for open_as, accepts in _readers().values():
        if accepts(start) is True:
            stream.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return open_as(stream, "")
    raise UnidentifiedImageError


@contextmanager
def _allowing(image: Image.Image) -> Iterator[None]:
    """Pillow checks a TIFF's size again as it loads, so its limit is lifted for that long."""
    if image.format != "TIFF" or image.width * image.height <= _PILLOWS_USUAL_LIMIT:
        yield
        return
    with _lifting_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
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


def _first_bytes(file: File) -> bytes:
    if isinstance(file, bytes):
        return file[:64]
    if not (file.is_file() and os.access(file, os.R_OK)):
        return b""
    with file.open("rb") as stream:
        return stream.read(64)


def _what_it_is(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the image; run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page, not an image; the download may have failed"
    if start[8:12] in _HEIF_BRANDS and "HEIF" not in _readers():
        return f"HEIC needs the 'heic' extra; {install_hint('heic')}"
    return "it is damaged, or not a JPEG, PNG, BMP, TIFF, WebP, GIF, AVIF or HEIC image"
