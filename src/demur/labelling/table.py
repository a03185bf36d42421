"""The CSV file of labels, in a form that `train` reads whatever the names in it."""

import csv
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import SoftFileLock, Timeout

from demur.base.errors import DemurError
from demur.base.file_kinds import Kind, check_replaceable
from demur.base.files import check_writable, replacing
from demur.base.text import printable
from demur.datasets.columns import LABELLING
from demur.datasets.options import DEFAULTS
from demur.datasets.readers.manifest import Manifest
from demur.datasets.readers.tables import SUFFIXES, read_table

NAME = "demur-labels.csv"
REFUSED = ""  # in place of a class, which cannot have this name
_FORMULA, _JSON = ("=", "+", "-", "@"), ("[", "{")  # how they start
_NO = ("", "no", "false", "0")
_PATIENCE = 10  # seconds
_TRIMMED = "\ufeff\u200b"  # from a cell's ends, as spaces are


def place_for(folder: Path, output: Path, asked: Path | None) -> Path:
    """In the folder; or, if that cannot be written or once could not, beside the model."""
    path, beside = asked or folder / NAME, output.with_name(f"{output.stem}-labels.csv")
    if path.suffix.lower() in SUFFIXES and path.suffix.lower() != ".csv":
        raise DemurError(f"The labels are written as CSV, so {path.name} must end in .csv.")
    if asked is None and not path.exists():
        path = beside if _is_about(beside, folder) else path
        try:
            check_writable(path)
        except DemurError:
            path = beside
    try:
        check_replaceable(path, Kind.LABELS)
        check_writable(path)
    except DemurError as error:
        raise DemurError(f"{error} --labels names another file for the labels.") from error
    return path


def _is_about(table: Path, folder: Path) -> bool:
    try:
        named = {(table.parent / cell).parent for cell in read(table, ())}
    except DemurError:  # the user's own file
        return False
    return any(_relative(one, folder.resolve()).parts[:1] != ("..",) for one in named)


def cells_for(images: Sequence[Path], table: Path) -> list[str]:
    """How the table names these images."""
    base = table.parent.resolve()
    folders = {folder: _relative(folder, base) for folder in {one.parent for one in images}}
    return [_path_cell((folders[one.parent] / one.name).as_posix()) for one in images]


def read(path: Path, cells: Collection[str]) -> dict[str, str]:
    """For each path's cell, a class or REFUSED. Other spellings of these `cells` become them."""
    if not path.exists() or not path.stat().st_size:
        return {}
    check_replaceable(path, Kind.LABELS)
    table, found = read_table(path, DEFAULTS), dict[str, str]()
    rows = zip(table.cells[0], Manifest(table, DEFAULTS).labels, table.cells[2], strict=True)
    for row, (cell, names, refuse) in enumerate(rows):
        if cell not in cells:
            (usual,) = cells_for([path.parent / cell.replace("\\", "/")], path)
            cell = usual if usual in cells else cell
        for name in [*names, *[REFUSED] * (refuse.casefold() not in _NO)]:
            if found.setdefault(cell, name) != name:
                raise DemurError(
                    f"{table.place(row)}: {cell} has several labels, or is refused too."
                )
    return found


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Against another run on this folder, which may be another user's or on another machine."""
    lock = SoftFileLock(path.with_name(f".{path.name}.lock"), _PATIENCE)
    try:
        lock.acquire()
    except Timeout as error:
        raise DemurError(
            f"Another run is writing {path.name}. If there is none, delete {lock.lock_file}."
        ) from error
    except OSError as error:
        raise DemurError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def write(path: Path, labels: Mapping[str, str]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        rows = ((cell, _label_cell(name), "" if name else "yes") for cell, name in labels.items())
        csv.writer(file, lineterminator="\n").writerows([LABELLING, *rows])


def _relative(folder: Path, base: Path) -> Path:
    # By links where they lie below the base, so that the folder can be moved as a whole.
    way = folder.absolute()
    if not way.is_relative_to(base) or ".." in way.parts:
        way = folder.resolve()
    with suppress(ValueError):  # no relative path leads to another drive
        return Path(os.path.relpath(way, base))
    return way


def _path_cell(path: str) -> str:
    if path != printable(path).strip().strip(_TRIMMED):
        path = quote(os.fsencode(path))
    return f"./{path}" if path.startswith(_FORMULA) else path


def _label_cell(name: str) -> str:
    return json.dumps([name], ensure_ascii=False) if name.startswith(_FORMULA + _JSON) else name
