"""Images written into a user's folders. No file that is there is ever replaced."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.messages import warn
from demur.base.scratch import scratch_in, sweep
from demur.images.decode import Cutter
from demur.images.sources import Source, part_of, path_of
from demur.runtime import heat
from demur.runtime.predictor import PredictedImage

_UNFIT_FOR_A_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')
_MOST_NAME_BYTES = 200
_LONGEST_HEAT_SIDE = 2048


def check_unused(folder: PathLike) -> None:
    """Two reviews number their groups differently, so one folder must not hold both."""
    sweep(Path(folder))
    if Path(folder).is_dir() and any(Path(folder).iterdir()):
        raise DemurError(f"{folder} is not empty. Give a new folder to sort into.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose contents move into `folder` once all are written."""
    scratch = scratch_in(folder)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for entry in list(scratch.iterdir()):
            entry.rename(folder / entry.name)
    except OSError as error:
        raise DemurError(f"Cannot sort into {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def folder_names(names: Sequence[str]) -> list[str]:
    """One for each, distinct also where the file system ignores case."""
    taken, folders = set(), []
    for name in names:
        folder = next(one for one in _numbered(_safe(name)) if one.casefold() not in taken)
        if folder != name:
            warn(f"The folder for '{name}' is called '{folder}'.")
        taken.add(folder.casefold())
        folders.append(folder)
    return folders


def copy_image(source: Source, path: str, cut: Cutter, folder: Path) -> None:
    """A file as it is; a frame, a box or an image that has no file, as a PNG."""
    if isinstance(source, Path):
        with source.open("rb") as original, _new_file(folder, source, source.suffix, path) as copy:
            shutil.copyfileobj(original, copy)
    else:
        with _new_file(folder, _name_for(source, path), ".png", path) as copy:
            cut.preprocess.without_region.upright(cut(source)).save(copy, "PNG", compress_level=1)


def write_heat_map(answer: PredictedImage, cut: Cutter, folder: Path) -> None:
    assert answer.source is not None and answer.heat_map is not None
    shown = cut.preprocess.whole(cut(answer.source), _LONGEST_HEAT_SIDE)
    name = _name_for(answer.source, answer.row.path)
    try:
        with _new_file(folder, name, ".png", answer.row.path) as file:
            heat.laid_over(answer.heat_map, shown).save(file, "PNG", compress_level=1)
    except OSError as error:
        raise DemurError(f"Cannot write into {folder}: {error.strerror or error}.") from error


def _name_for(source: Source, path: str) -> PurePath:
    """Such as `line-frame-000012.png`, or `shelf-box-10-20-64-48.png`."""
    frame, box = part_of(source)
    stem = path.removesuffix(PurePath(path).suffix) if path_of(source) else path
    stem += "" if frame is None else f"-frame-{frame:06}"
    stem += "" if box is None else "-box-{}-{}-{}-{}".format(*box)
    return PurePath(f"{stem}.png")


@contextmanager
def _new_file(folder: Path, name: PurePath, suffix: str, original: str) -> Iterator[BinaryIO]:
    """It gets its name once it is whole; if that is taken, with its folder's name before it."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = scratch_in(folder)
    try:
        scratch.touch(_mode_for_a_copy(original))
        with scratch.open("wb") as file:
            yield file
        longer = _safe(f"{name.parent.name}-{name.stem}".removeprefix("-"))
        stems = itertools.chain([_safe(name.stem)], _numbered(longer))
        paths = (folder / f"{stem}{suffix}" for stem in stems)
        scratch.rename(next(itertools.filterfalse(os.path.lexists, paths)))
    finally:
        scratch.unlink(missing_ok=True)


def _mode_for_a_copy(original: str) -> int:
    """No more open than the image's file, or than the zip or the array file that holds it."""
    path = Path(re.sub(r"\[\d+]$", "", original))
    file = next(filter(os.path.isfile, (path, *path.parents)), None)
    return 0o666 if file is None else file.stat().st_mode & 0o666 | 0o600


def _safe(name: str) -> str:
    short = name.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore")
    return _UNFIT_FOR_A_NAME.sub("_", short) or "_"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
