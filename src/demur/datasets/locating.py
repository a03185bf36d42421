"""Finding the files that a table's rows name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from demur.base.errors import DemurError
from demur.base.text import canonical
from demur.datasets import names
from demur.datasets.readers import folders
from demur.images.image_files import SUFFIXES

_DEEPEST_SEARCH = 4


def locate(table: str, folder: Path | None, cells: Sequence[str], split: str) -> list[Path]:
    """Paths relative to the folder; or, if none is, names or ids of images below it.

    The choice holds for all rows, so a missing file is reported and not replaced by a namesake.
    A table in memory has no folder to search, and its paths are the process's.
    """
    base = folder or Path()
    found = [_as_written(base, cell) for cell in cells]
    if folder and not any(found):
        found = _search(table, folder, cells, split)
    return [path or base / cell.replace("\\", "/") for path, cell in zip(found, cells, strict=True)]


def _as_written(folder: Path, cell: str) -> Path | None:
    forward = cell.replace("\\", "/")
    spellings = [cell, forward, canonical(forward), unicodedata.normalize("NFD", forward)]
    # As in a URL: so `demur label` writes a name with a line break, or with bytes that are no text.
    spellings.append(unquote(cell, errors="surrogateescape"))
    candidates = (folder / spelling for spelling in dict.fromkeys(spellings))
    # Unlike Path.exists, lexists answers False for a name that the system cannot hold.
    found = next((path for path in candidates if os.path.lexists(path)), None)
    return None if found is None or found.is_dir() else found


def _search(table: str, folder: Path, cells: Sequence[str], split: str) -> list[Path | None]:
    index = _Index(folder)
    candidates = [index.matches(cell) for cell in cells]

    def is_own(path: Path) -> bool:
        return split in map(names.split_of, path.relative_to(folder).parts[:-1])

    # Ids often start again in test/, and masks are named after their images.
    for is_wanted in (lambda path: not names.holds_masks(path.parent.name), is_own):
        narrowed = [list(filter(is_wanted, paths)) for paths in candidates]
        if any(narrowed):
            candidates = narrowed
    for cell, paths in zip(cells, candidates, strict=True):
        if len(paths) > 1:
            raise DemurError(
                f"{table}: '{cell}' could be {paths[0]} or {paths[1]}. Give each image's path."
            )
    return [paths[0] if paths else None for paths in candidates]


class _Index:
    """The images below a folder, by every ending of their paths, with and without extension."""

    def __init__(self, folder: Path) -> None:
        self.by_ending: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self.by_path: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self.by_number: dict[str, list[Path]] = defaultdict(list)
        for path in folders.files_below(folder, deepest=_DEEPEST_SEARCH):
            if path.suffix.lower() not in SUFFIXES:
                continue
            above = tuple(map(canonical, path.relative_to(folder).parts[:-1]))
            for name in map(canonical, (path.name, path.stem)):
                self.by_path[*above, name].append(path)
                for start in range(len(above) + 1):
                    self.by_ending[*above[start:], name].append(path)
            if path.stem.isdecimal():
                self.by_number[path.stem.lstrip("0")].append(path)

    def matches(self, cell: str) -> list[Path]:
        parts = tuple(
            p for p in canonical(cell).replace("\\", "/").split("/") if p not in ("", ".")
        )
        if parts in self.by_ending:
            return self.by_ending[parts]
        for start in range(1, len(parts)):  # a path from the machine that made the table
            if parts[start:] in self.by_path:
                return self.by_path[parts[start:]]
        # A spreadsheet drops an id's leading zeros.
        return self.by_number.get(cell.lstrip("0"), []) if cell.isdecimal() else []
