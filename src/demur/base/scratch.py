"""Unfinished files, and clearing away those of runs that were stopped."""

import functools
import os
import re
import shutil
import signal
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_NAME = re.compile(r"\.demur-(?:(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{12}\.part")
_SECONDS_UNTIL_ABANDONED = 3600  # without a write, where the writer cannot be looked for


def scratch_in(folder: Path) -> Path:
    """A new name, which tells a later run who was writing it."""
    return folder / f".demur-{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.part"


def sweep(folder: Path) -> None:
    """Remove what killed runs left in a folder."""
    for path in folder.glob(".demur-*.part"):
        with suppress(OSError):
            if _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM run `finally` blocks. For the command only: a host's signals are its own."""

    def leave(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _is_abandoned(path: Path) -> bool:
    name = _NAME.fullmatch(path.name)
    if name is None:
        return False
    if name["machine"] != _machine() or os.name != "posix":
        return time.time() - path.stat().st_mtime > _SECONDS_UNTIL_ABANDONED
    try:
        os.kill(int(name["pid"]), 0)  # signal 0 only asks whether the process exists
    except ProcessLookupError:
        return True
    return False


@functools.cache
def _machine() -> str:
    """Differs wherever process numbers mean something else: between hosts, and containers."""
    container = 0
    with suppress(OSError):
        container = Path("/proc/self/ns/pid").stat().st_ino
    return f"{zlib.crc32(f'{socket.gethostname()} {container}'.encode()):08x}"
