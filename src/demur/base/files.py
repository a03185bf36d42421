"""Writing files so that a kill or a full disk loses nothing."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError
from demur.base.file_kinds import check_replaceable, kind_of
from demur.base.scratch import scratch_in, sweep

PathLike = str | os.PathLike[str]


def check_writable(*paths: PathLike | None) -> None:
    """Find an unusable output before the work that would fill it."""
    for path in (Path(path) for path in paths if path is not None):
        try:
            if path.is_dir():
                raise DemurError(f"Cannot write {path}: it is a folder. Give a file name.")
            if path.exists() and not path.is_file():
                raise DemurError(f"Cannot write {path}: it is not a regular file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            # Not by tempfile, which on Windows can retry an unwritable folder for hours.
            probe = scratch_in(Path(os.path.realpath(path)).parent)
            try:
                probe.write_bytes(b"\0")
            finally:
                probe.unlink(missing_ok=True)
        except OSError as error:
            in_the_way = isinstance(error, FileExistsError)
            cause = f"{error.filename} is a file, not a folder" if in_the_way else error.strerror
            raise DemurError(f"Cannot write {path}: {cause}.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk.

    It replaces only a file of its own kind, and keeps that file's mode.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    sweep(target.parent)
    scratch = scratch_in(target.parent)
    try:
        if target.exists():
            scratch.touch(0o600)  # the earlier file may be private
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            check_replaceable(Path(path), kind_of(scratch))
            _inherit_access(target.stat(), scratch)
        scratch.replace(target)
    except OSError as error:
        raise DemurError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file there is unchanged."
        ) from error
    finally:
        scratch.unlink(missing_ok=True)


def _inherit_access(earlier: os.stat_result, path: Path) -> None:
    for owners in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
        with suppress(OSError, AttributeError):  # only root gives files away; Windows has no chown
            os.chown(path, *owners)
    with suppress(OSError):  # FAT has no modes
        path.chmod(stat.S_IMODE(earlier.st_mode))


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
