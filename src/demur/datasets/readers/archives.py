"""Zip files, unpacked once into the cache and then read as folders."""

import atexit
import hashlib
import os
import shutil
import tempfile
import threading
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from demur.base.errors import DemurError
from demur.base.files import cache_folder
from demur.base.progress import progress
from demur.base.scratch import scratch_in, sweep
from demur.base.text import decode_text

ARCHIVES_KEPT = 4
_NAME_IS_UTF8 = 0x800
_one_at_a_time = threading.Lock()
Members = dict[Path, zipfile.ZipInfo]


class Archive(NamedTuple):
    file: Path
    folder: Path  # where it is unpacked
    doubt: str | None  # about the encoding of its names
    paths: frozenset[Path]  # of its files, once unpacked

    def restore(self, path: Path) -> None:
        """Unpack again if this file has gone: the cache may be emptied during a run."""
        with _one_at_a_time:
            if path in self.paths and not path.exists():
                unpacked(self.file, self.folder.parent)


def unpacked(path: Path, into: Path | None = None) -> Archive:
    try:
        with zipfile.ZipFile(path) as archive:
            members, doubt = _members(path, archive)
            listed = [(name, member.CRC, member.file_size) for name, member in members.items()]
            folder = (into or _cache()) / hashlib.sha256(ascii(listed).encode()).hexdigest()[:32]
            if not _is_whole(folder, members):
                _unpack(path, archive, members, folder)
            with suppress(OSError):
                os.utime(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError) as error:
        raise DemurError(f"{path} is cut off, damaged or not a zip file ({error}).") from error
    except (OSError, RuntimeError) as error:  # a password, an unknown method, a full disk
        raise DemurError(f"Cannot unpack {path} ({error}). Give the unpacked folder.") from error
    return Archive(path, folder, doubt, frozenset(folder / name for name in members))


def _members(path: Path, archive: zipfile.ZipFile) -> tuple[Members, str | None]:
    """Windows and macOS write names in their own encodings, and do not say so."""
    files = [one for one in archive.infolist() if not one.filename.endswith(("/", "\\"))]
    names = {one: one.filename for one in files}
    unmarked = [one for one in files if not (one.flag_bits & _NAME_IS_UTF8 or names[one].isascii())]
    doubt = None
    if unmarked:
        raw = "\n".join(names[one].replace("\n", " ") for one in unmarked).encode("cp437")
        text, doubt = decode_text(raw, f"The list of files in {path}")
        names |= zip(unmarked, text.split("\n"), strict=True)
    members = {}
    for member, name in names.items():
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts or not parts or Path(*parts).anchor:
            raise DemurError(f"{path} holds '{name}', which lies outside it.")
        members[Path(*parts)] = member
    return members, doubt


def _is_whole(folder: Path, members: Members) -> bool:
    try:
        sizes = ((folder / name).stat().st_size == one.file_size for name, one in members.items())
        return folder.is_dir() and all(sizes)
    except OSError:
        return False


def _cache() -> Path:
    """Or, where that cannot be written, a folder that ends with the run."""
    with suppress(OSError, ImportError):
        (folder := cache_folder("archives")).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = Path(tempfile.mkdtemp(prefix="demur-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _unpack(path: Path, archive: zipfile.ZipFile, members: Members, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    sweep(folder.parent)
    newest_first = sorted(folder.parent.glob("[!.]*"), key=lambda one: -one.stat().st_mtime)
    for old in newest_first[ARCHIVES_KEPT - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    size = sum(member.file_size for member in members.values())
    if size > shutil.disk_usage(folder.parent).free:
        raise DemurError(
            f"{path} unpacks to {size:,} bytes, more than {folder.parent} has room for. Set "
            "DEMUR_CACHE to a folder with room."
        )
    (scratch := scratch_in(folder.parent)).mkdir()
    try:
        with progress(f"Unpacking {path.name}", len(members)) as advance:
            for name, member in members.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as packed, (scratch / name).open("wb") as file:
                    shutil.copyfileobj(packed, file)
                advance(1)
        if not _is_whole(folder, members):  # another process may have finished first
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
    except OSError:
        if not _is_whole(folder, members):
            raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
