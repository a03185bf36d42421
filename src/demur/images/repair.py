"""Files that hold all their pixels, but that Pillow refuses."""

import io
import struct
import zlib
from typing import NamedTuple

from PIL import JpegImagePlugin

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
SIGNATURES = (_JPEG, _PNG)
_JPEG_END = b"\xff\xd9"
_CHECKED_SIDE = 1024  # a larger JPEG is compared at a fraction of its size
_MAX_PROFILE_BYTES = 64 * 1024**2


class Mended(NamedTuple):
    content: bytes
    profile: bytes | None = None  # a colour profile that was taken out of it


def mended(content: bytes) -> Mended | None:
    try:
        return _with_end_marker(content) if content.startswith(_JPEG) else _without_notes(content)
    except (OSError, SyntaxError, ValueError, struct.error, zlib.error):
        return None


def _with_end_marker(jpeg: bytes) -> Mended | None:
    """Some cameras leave the marker off. Given one, a decoder fills in whatever is missing, so
    the file is whole only if further bytes before the marker change no pixel."""
    if jpeg.endswith((_JPEG_END, bytes(16))):  # zeros are the rest of an unfinished download
        return None
    checksums = set()
    for filler in (b"", bytes(range(1, 250, 3)), bytes(range(250, 1, -7))):
        with JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg + filler + _JPEG_END)) as image:
            image.draft(None, (_CHECKED_SIDE, _CHECKED_SIDE))
            checksums.add(zlib.crc32(image.tobytes()))
        if len(checksums) > 1:
            return None
    return Mended(jpeg + _JPEG_END)


def _without_notes(png: bytes) -> Mended | None:
    """Pillow refuses text or a profile above 1 MB, by a limit that belongs to the host program."""
    kept, profile, start = [_PNG], None, len(_PNG)
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        chunk = png[start : start + length + 12]
        if kind == b"iCCP":
            packed = chunk[8:-4].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(packed, _MAX_PROFILE_BYTES)
        elif kind not in (b"tEXt", b"zTXt", b"iTXt"):
            kept.append(chunk)
        start += len(chunk)
    content = b"".join(kept)
    return Mended(content, profile) if len(content) < start else None
