"""Zip files, whose images and labels are unpacked once into the cache and read as a folder."""

import hashlib
import shutil
import struct
import threading
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

from demur.base.errors import DemurError
from demur.base.file_cache import cached_folder
from demur.base.progress import progress
from demur.base.text import decode_text
from demur.datasets.readers import annotations, tables
from demur.datasets.readers.folders import MAX_DEPTH
from demur.images.image_files import looks_like_image

# A zip may unpack to this many times its size, or to the floor. Photos hardly shrink at all.
MAX_EXPANSION, _EXPANSION_FLOOR = 100, 32 * 1024**2
_HEAD = 64  # bytes, which show whether a file is an image. Of any other, no more is written.
_TEXTS = (*tables.SUFFIXES, *annotations.SUFFIXES)
_NAME_IS_UTF8, _UNICODE_PATH_FIELD = 0x800, 0x7075
_one_at_a_time = threading.Lock()
Members = dict[Path, zipfile.ZipInfo]


class Archive(NamedTuple):
    file: Path
    encoding: str | None  # of its names
    folder: Path  # where it is unpacked
    paths: frozenset[Path]  # of its files, once unpacked

    def restore(self, path: Path) -> None:
        """Unpack again if this file has gone: the cache may be emptied during a run."""
        with _one_at_a_time:
            if path in self.paths and not path.exists():
                unpacked(self.file, self.encoding)


def unpacked(path: Path, encoding: str | None) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(path, archive, encoding)
            listed = [(name, member.CRC, member.file_size) for name, member in members.items()]
            key = hashlib.sha256(ascii((listed, _TEXTS)).encode()).hexdigest()[:16]
            fill, is_whole = partial(_unpack, path, archive, members), partial(_is_whole, members)
            folder = cached_folder("archives", key, fill, is_whole)
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError) as error:
        raise DemurError(f"{path} is cut off, damaged or not a zip file ({error}).") from error
    except (OSError, RuntimeError) as error:  # a password, an unknown method
        raise DemurError(f"Cannot unpack {path} ({error}). Give the unpacked folder.") from error
    # Inside a folder of the zip's name, so that messages about its files show where they are from.
    return Archive(path, encoding, folder / path.name, frozenset(folder / one for one in members))


def _members(path: Path, archive: zipfile.ZipFile, encoding: str | None) -> Members:
    members = {}
    for member in archive.infolist():
        name = _name_of(path, member, encoding).replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts or Path(*parts).anchor:
            raise DemurError(f"{path} holds '{name}', which lies outside it.")
        if len(parts) > MAX_DEPTH:
            raise DemurError(f"The folders in {path} are nested more than {MAX_DEPTH} deep.")
        if parts and not name.endswith("/"):
            members[Path(path.name, *parts)] = member
    if not members:
        raise DemurError(f"There are no images in {path}.")
    return members


def _name_of(path: Path, member: zipfile.ZipInfo, encoding: str | None) -> str:
    """macOS writes UTF-8 and Windows its console's code page, and neither says so."""
    if member.flag_bits & _NAME_IS_UTF8:
        return member.filename
    raw, extra = member.orig_filename.partition("\0")[0].encode("cp437"), member.extra
    while len(extra) >= 4:  # zipfile itself reads this field only from Python 3.12
        kind, size = struct.unpack("<HH", extra[:4])
        if kind == _UNICODE_PATH_FIELD and extra[5:9] == struct.pack("<I", zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    if raw.isascii():
        return raw.decode()
    return decode_text(raw, encoding, f"A name in {path}", usual="cp850, cp866 or cp932")


def _is_whole(members: Members, folder: Path) -> bool:
    try:
        sizes = {name: (folder / name).stat().st_size for name in members}
    except OSError:
        return False
    return all(sizes[name] in (member.file_size, _HEAD) for name, member in members.items())


def _unpack(path: Path, archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    room = max(_EXPANSION_FLOOR, MAX_EXPANSION * path.stat().st_size)
    with progress(f"Unpacking {path.name}", len(members)) as advance:
        for name, member in members.items():
            (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as packed:
                target.write_bytes(packed.read(_HEAD))
                if target.suffix.lower() in _TEXTS or looks_like_image(target):
                    if (room := room - member.file_size) < 0:
                        raise DemurError(
                            f"{path} unpacks to more than {MAX_EXPANSION} times its size. If you "
                            "trust it, unpack it yourself and give the folder."
                        )
                    with target.open("ab") as file:
                        shutil.copyfileobj(packed, file)
            advance(1)
