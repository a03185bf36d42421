"""Images written into a user's folders. No file that is there is ever replaced."""

import itertools
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.messages import warn
from demur.images.decode import Preprocess, Source
from demur.runtime import heat
from demur.runtime.predictor import Answer

_UNFIT_FOR_A_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')
_MOST_NAME_BYTES = 200
_LONGEST_HEAT_SIDE = 2048


def check_unused(folder: PathLike) -> None:
    """Two reviews number their groups differently, so one folder must not hold both."""
    if Path(folder).is_dir() and any(Path(folder).iterdir()):
        raise DemurError(f"{folder} is not empty. Give a new folder to sort into.")
    check_writable(Path(folder) / "image")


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


def copy_image(source: Source, path: str, preprocess: Preprocess, folder: Path) -> None:
    """A file as it is; an image that has none, as a PNG."""
    if isinstance(source, Path):
        with source.open("rb") as original, _new_file(folder, source, source.suffix) as copy:
            shutil.copyfileobj(original, copy)
    else:
        with _new_file(folder, PurePath(PurePath(path).name + ".png"), ".png") as copy:
            preprocess.upright(source).save(copy, "PNG")


def write_heat_map(answer: Answer, preprocess: Preprocess, folder: Path) -> None:
    assert answer.source is not None and answer.heat_map is not None
    image = preprocess.upright(answer.source, _LONGEST_HEAT_SIDE)
    path = PurePath(answer.row.path + ("" if isinstance(answer.source, Path) else ".png"))
    with _new_file(folder, path, ".png") as file:
        heat.laid_over(image, answer.heat_map, preprocess).save(file, "PNG", compress_level=1)


@contextmanager
def _new_file(folder: Path, original: PurePath, suffix: str) -> Iterator[BinaryIO]:
    """Under the original's name; if that is taken, with its folder's name before it."""
    folder.mkdir(parents=True, exist_ok=True)
    longer = _safe(f"{original.parent.name}-{original.stem}".removeprefix("-"))
    for stem in itertools.chain([_safe(original.stem)], _numbered(longer)):
        path = folder / f"{stem}{suffix}"
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        try:
            with file:
                yield file
        except BaseException:
            path.unlink()  # half an image would be taken for a whole one
            raise
        return


def _safe(name: str) -> str:
    short = name.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore")
    return _UNFIT_FOR_A_NAME.sub("_", short) or "_"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
