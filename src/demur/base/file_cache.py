"""The cache: what demur can compute again. It holds users' images, so only its owner may enter."""

import atexit
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from demur.base import environment
from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.scratch import scratch_in, sweep

Kind = Literal["archives", "pixels", "features", "models"]
ENTRIES_KEPT = 4  # of each kind: a run's training, known and unknown sets, and one to spare
_OWNER_ONLY = 0o700


def cache_folder(kind: Kind) -> Path:
    """That kind's folder; or, where the cache cannot be used, one that ends with the run."""
    try:
        root = environment.path("DEMUR_CACHE") or _systems_place()
        root.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        (root / kind).mkdir(_OWNER_ONLY, exist_ok=True)
        _close_to_others(root)
        (root / kind).chmod(_OWNER_ONLY)  # raises if the folder is another user's
        return root / kind
    except ImportError:
        return _temporary(kind)
    except OSError as error:
        warn(f"Going on without the cache: {error}")
        return _temporary(kind)


def cached_folder(
    kind: Kind, key: str, fill: Callable[[Path], None], is_whole: Callable[[Path], bool]
) -> Path:
    """The entry called `key`. If it is absent or not whole, `fill` writes it into an empty folder.

    An entry appears whole or not at all, and pushes out the one that was unused for longest.
    """
    try:
        return _entry(cache_folder(kind) / key, fill, is_whole)
    except OSError as error:
        warn(f"Going on without the cache: {error}")
    try:
        return _entry(_temporary(kind) / key, fill, is_whole)
    except OSError as error:
        raise DemurError(
            f"Cannot write working files: {error.strerror or error}. Set DEMUR_CACHE to a folder "
            "with room."
        ) from error


def _entry(entry: Path, fill: Callable[[Path], None], is_whole: Callable[[Path], bool]) -> Path:
    def is_ready() -> bool:
        return entry.is_dir() and is_whole(entry)

    if not is_ready():
        _make_room(entry)
        (scratch := scratch_in(entry.parent)).mkdir()
        try:
            fill(scratch)
            if not is_ready():  # another process may have finished first
                _remove(entry)
                scratch.rename(entry)
        except OSError:
            if not is_ready():
                raise
        finally:
            _remove(scratch)
    with suppress(OSError):
        os.utime(entry)
    return entry


def _make_room(entry: Path) -> None:
    sweep(entry.parent)
    with suppress(OSError):  # another process may be doing the same
        others = [one for one in entry.parent.glob("[!.]*") if one != entry]
        for old in sorted(others, key=lambda one: -one.stat().st_mtime)[ENTRIES_KEPT - 1 :]:
            _remove(old)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _close_to_others(root: Path) -> None:
    """A folder that serves other ends too, such as /tmp, keeps its mode."""
    ours = [root / kind for kind in get_args(Kind)]
    is_shared = root.stat().st_mode & stat.S_ISVTX or set(root.iterdir()) - {*ours, root / "data"}
    for folder in ours if is_shared else [root, *ours]:
        with suppress(OSError):
            folder.chmod(_OWNER_ONLY)


def _systems_place() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("demur", appauthor=False)


@functools.cache
def _temporary(kind: Kind) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"demur-{kind}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
