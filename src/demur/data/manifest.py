"""CSV manifests of `path,label,group`, as people and spreadsheets save them."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import canonical, read_text
from demur.data.dataset import Dataset

SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_SPELLINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category"),
    "group": ("group", "groupid"),
}
Row = tuple[int, list[str]]


def read_manifest(path: Path, labelled: bool) -> Dataset:
    header, rows = _table(path, read_text(path))
    columns = _columns(path, header)
    if labelled and "label" not in columns:
        raise DemurError(f"{path} has no 'label' column; its header is: {', '.join(header)}.")
    needed = ("path", "label") if labelled else ("path",)
    values: dict[str, list[str]] = {name: [] for name in columns}
    for line, cells in rows:
        if cells == header:
            continue  # repeated where files were joined
        if any(cells[len(header) :]):
            raise DemurError(
                f"{path}, line {line}: more cells than the header has columns. Put quotes around "
                "a name that holds the separator."
            )
        for name, index in columns.items():
            cell = cells[index] if index < len(cells) else ""
            if name in needed and not cell:
                raise DemurError(f"{path}, line {line}: the {name} is empty in '{cells[0]}'.")
            if "\n" in cell:
                raise DemurError(f"{path}, line {line}: the {name} spans lines. Is a quote open?")
            values[name].append(cell)
    if not values["path"]:
        raise DemurError(f"{path} lists no images.")
    if labelled:
        _warn_of_near_twins(path, values["label"])
    return Dataset.of(
        path.stem,
        [_locate(path.parent, cell) for cell in values["path"]],
        values["label"] if labelled else None,
        groups=[canonical(cell) for cell in values["group"]] if "group" in values else None,
        origin=str(path.absolute()),
    )


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            stripped = [cell.strip().strip("\ufeff\u200b") for cell in cells]
            if any(stripped):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise DemurError(f"{path}, line {reader.line_num}: {error}. Is a quote open?") from error


def _table(path: Path, text: str) -> tuple[list[str], Iterator[Row]]:
    """The header is the row, under any separator, that names the most columns."""
    best: tuple[int, str, int] | None = None
    for delimiter in _DELIMITERS:
        start = _rows(path, text[:65536], delimiter)
        for _, (line, cells) in zip(range(_HEADER_SEARCH_ROWS), start, strict=False):
            keys = {_key(cell) for cell in cells}
            named = [name for name, spellings in _SPELLINGS.items() if keys & set(spellings)]
            if "path" in named and (best is None or len(named) > best[0]):
                best = len(named), delimiter, line
    if best is None:
        raise DemurError(
            f"{path} has no header row with a 'path' column. Start it with: path,label"
        )
    _, delimiter, header_line = best
    rows = (row for row in _rows(path, text, delimiter) if row[0] >= header_line)
    return next(rows)[1], rows


def _key(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def _columns(path: Path, header: list[str]) -> dict[str, int]:
    keys = [_key(cell) for cell in header]
    columns = {}
    for name, spellings in _SPELLINGS.items():
        exact = [index for index, key in enumerate(keys) if key == name]
        found = exact or [index for index, key in enumerate(keys) if key in spellings]
        if len(found) > 1:
            raise DemurError(
                f"{path}: both '{header[found[0]]}' and '{header[found[1]]}' could be the {name} "
                f"column. Call exactly one '{name}'."
            )
        if found:
            columns[name] = found[0]
    return columns


def _locate(folder: Path, cell: str) -> Path:
    forward = cell.replace("\\", "/")
    spellings = (cell, forward, canonical(forward), unicodedata.normalize("NFD", forward))
    candidates = (folder / spelling for spelling in spellings)
    # Unlike Path.exists, lexists answers False for a name that the system cannot hold.
    return next((path for path in candidates if os.path.lexists(path)), folder / forward)


def _warn_of_near_twins(path: Path, labels: list[str]) -> None:
    seen: dict[str, str] = {}
    for label in sorted({canonical(label) for label in labels}):
        twin = seen.setdefault(label.casefold(), label)
        if twin != label:
            warn(f"{path}: '{twin}' and '{label}' differ only in case but count as two classes.")
