"""Tables that list images, with their labels, groups and splits."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from demur.base.errors import DemurError, NoLabelsError
from demur.base.messages import warn
from demur.base.text import canonical, listing
from demur.datasets import columns, part_names
from demur.datasets.dataset import Dataset
from demur.datasets.labels import meaning, tidy
from demur.datasets.locating import locate
from demur.datasets.readers.tables import Table
from demur.datasets.spool import Spool
from demur.images import arrays
from demur.images.decode import Source

WHOLE = ""  # in place of a part, for a set that has none
# What R, pandas, SQL and spreadsheets write for a missing value.
_MISSING = frozenset(
    "NA N/A n/a #N/A <NA> NaN nan NAN null NULL \\N #REF! #VALUE! #NAME? #DIV/0!".split()  # noqa: SIM905
)
_PERHAPS_MISSING = ("None", "?", "-", "na", "Null", "unlabeled", "unlabelled", "Unlabeled")
_BITS = {"0": False, "1": True, "false": False, "true": True}


class Manifest:
    def __init__(self, table: Table) -> None:
        self.table = table
        # Roboflow's other columns are all classes, whatever they are called.
        self.is_one_hot = table.path is not None and table.path.name == "_classes.csv"
        header = table.header[:1] if self.is_one_hot else table.header
        found = {
            role: columns.find(table.name, header, role)
            for role in ("path", "label", "group", "split")
        }
        self.columns = {role: index for role, index in found.items() if index is not None}
        if "path" not in self.columns:
            raise DemurError(
                f"{table.name} has no 'path' or 'image' column; it has {listing(table.header)}."
            )
        if not table.numbers:
            raise DemurError(f"{table.name} lists no images.")
        self.named_part = table.path and part_names.part_of(table.path.stem)

    @cached_property
    def has_labels(self) -> bool:
        return any(self.labels)

    @cached_property
    def classes(self) -> list[str] | None:
        """Their names in order, where the table declares them."""
        if "label" in self.columns:
            return self.table.class_names.get(self.table.header[self.columns["label"]])
        return list(self._one_hot) or None

    @cached_property
    def labels(self) -> list[list[str]]:
        """For each row, all that it has: a usable row has one."""
        rows = range(len(self.table.numbers))
        if self._one_hot:
            return [[name for name, bits in self._one_hot.items() if bits[row]] for row in rows]
        index = self.columns.get("label", self._only_other_column)
        if index is None:
            return [[] for _ in rows]
        return [self._labels_in(cell) for cell in self.table.cells[index]]

    @cached_property
    def rows_by_part(self) -> dict[str, list[int]]:
        """By the split column, if it names several parts."""
        rows = self._rows_by_split
        if WHOLE in rows and len(rows) > 1:
            row = rows[WHOLE][0]
            raise DemurError(
                f"{self.table.place(row)}: the split '{self._texts('split')[row]}' is not train, "
                "val or test."
            )
        return rows

    @cached_property
    def _rows_by_split(self) -> dict[str, list[int]]:
        """Rows of no known part are under WHOLE."""
        values = self._texts("split")
        parts = {value: part_names.part_of(value) for value in set(values)}
        if len(parts) < 2:
            return {WHOLE: list(range(len(self.table.numbers)))}
        rows: dict[str, list[int]] = {}
        for row, value in enumerate(values):
            rows.setdefault(parts[value] or WHOLE, []).append(row)
        return rows

    @cached_property
    def paths(self) -> list[Path] | None:
        """None where the table holds the images themselves."""
        cells = self.table.cells[self.columns["path"]]
        if any(_is_image(_unwrapped(cell)) for cell in cells):
            return None
        names = [columns.text(_unwrapped(cell)) for cell in cells]
        folder = self.table.path.parent if self.table.path else Path()
        found: dict[int, Path] = {}
        for part, rows in self._rows_by_split.items():
            own = part or self.named_part or ("train" if self.has_labels else "test")
            may_search = self.table.path is not None
            paths = locate(self.table.name, folder, [names[row] for row in rows], own, may_search)
            found |= zip(rows, paths, strict=True)
        return [found[row] for row in range(len(names))]

    def sources(self, rows: Sequence[int]) -> Iterator[Source]:
        wanted, table = set(rows), self.table
        for row, cell in enumerate(map(_unwrapped, table.cells[self.columns["path"]])):
            if row not in wanted:
                continue
            if _is_image(cell):
                yield arrays.as_image(cell, table.place(row)) if arrays.is_array(cell) else cell
            elif not (name := columns.text(cell)) or "\n" in name:
                fault = "spans lines. Is a quote open?" if name else "is empty."
                raise DemurError(f"{table.place(row)}: the path {fault}")
            elif self.paths is None:
                yield (table.path.parent if table.path else Path()) / name
            else:
                yield self.paths[row]

    def label(self, row: int) -> str:
        if not self.has_labels and "label" not in self.columns:
            raise NoLabelsError(
                f"{self.table.name} has no 'label' column; its header is: "
                f"{', '.join(self.table.header)}."
            )
        found, place = self.labels[row], self.table.place(row)
        if not found:
            raise DemurError(f"{place}: the label is empty. Label that row, or remove it.")
        if len(found) > 1:
            raise DemurError(f"{place} has the labels {listing(found)}; an image takes one class.")
        if found[0] in _MISSING and self.classes is None:
            raise DemurError(
                f"{place}: the label '{found[0]}' marks a missing value. Label that row or remove "
                "it; if this is a class, give it another name."
            )
        return found[0]

    def groups(self, rows: Sequence[int]) -> list[str]:
        values = self._texts("group") or [""] * len(self.table.numbers)
        return ["" if values[row] in _MISSING else canonical(values[row]) for row in rows]

    def doubts(self, labelled: bool) -> Iterator[str]:
        table = self.table
        if table.doubt:
            yield table.doubt
        if not labelled:
            return
        if "label" not in self.columns and not self._one_hot and self.has_labels:
            name = table.header[self._only_other_column or 0]
            yield f"{table.name} has no 'label' column, so '{name}' was taken for it."
        splits = sorted(set(self._texts("split")))
        if len(splits) > 1 and WHOLE in self.rows_by_part:
            yield (
                f"{table.name}: the column '{table.header[self.columns['split']]}' holds "
                f"{listing(splits, 4)} and not train, val or test, so it is no split: every row "
                "is used."
            )
        if "label" in self.columns and "split" not in self.columns:
            for name in filter(columns.may_flag_a_split, table.header):
                yield (
                    f"{table.name}: the column '{name}' is not taken as a split, so every row is "
                    "used. For one, add a column 'split' with train, val or test."
                )

    def _texts(self, role: str) -> list[str]:
        cells = self.table.cells[self.columns[role]] if role in self.columns else ()
        return [columns.text(cell).strip() for cell in cells]

    def _labels_in(self, cell: Any) -> list[str]:
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        values = list(cell) if isinstance(cell, list | tuple) else [cell]
        if len(values) > 1 and values.count(1) == 1 == len(values) - values.count(0):
            values = [values.index(1)]
        if (names := self.classes) is not None:  # -1 is Hugging Face's "no label"
            return [tidy(names[value]) for value in values if value in range(len(names))]
        return [text for value in values if (text := tidy(columns.text(value)))]

    @cached_property
    def _others(self) -> list[int]:
        """Named columns without a role."""
        header, taken = self.table.header, self.columns.values()
        return [
            index
            for index, name in enumerate(header)
            if index not in taken and name and not name.startswith("Unnamed: ")
        ]

    @cached_property
    def _one_hot(self) -> dict[str, list[bool]]:
        if "label" in self.columns:
            return {}
        found = {}
        for index in self._others:
            bits = [
                _BITS.get(meaning(columns.text(cell) or "0")) for cell in self.table.cells[index]
            ]
            if None not in bits:
                found[tidy(self.table.header[index])] = list(map(bool, bits))
        return found if len(found) > 1 or self.is_one_hot else {}

    @cached_property
    def _only_other_column(self) -> int | None:
        """As in `id,has_cactus`. Captions and measurements do not repeat."""
        if len(self._others) != 1:
            return None
        values = [columns.text(cell) for cell in self.table.cells[self._others[0]]]
        return self._others[0] if 2 <= len(set(values)) <= len(values) / 2 else None


class Rows(NamedTuple):
    manifest: Manifest
    rows: Sequence[int]


def read_rows(chosen: Sequence[Rows], labelled: bool = True) -> Dataset:
    """One set from the rows of a table, or of several shards."""
    first = chosen[0].manifest
    labels = [one.label(row) for one, rows in chosen for row in rows] if labelled else None
    for doubt in (doubt for one, _ in chosen for doubt in one.doubts(labelled)):
        warn(doubt)
    groups = [group for one, rows in chosen for group in one.groups(rows)]
    sources = (source for one, rows in chosen for source in one.sources(rows))
    items: Sequence[Source] = Spool(sources) if first.paths is None else list(sources)
    if labels is not None:
        _warn_of_odd_labels(first.table.name, labels, items if first.paths else ())
    path = first.table.path
    dataset = Dataset.of(
        path.stem if path else "images",
        items,
        labels,
        first.classes and list(map(tidy, first.classes)),
        groups if "group" in first.columns else None,
        origin=str((path if len(chosen) == 1 else path.parent).absolute()) if path else None,
    )
    return replace(dataset, is_ordered=first.classes is not None)


def all_rows(manifest: Manifest) -> Rows:
    return Rows(manifest, range(len(manifest.table.numbers)))


def _warn_of_odd_labels(name: str, labels: list[str], paths: Sequence[Source]) -> None:
    names = set(labels)
    doubtful = {*_PERHAPS_MISSING, "-1"} if {"0", "1"} <= names else _PERHAPS_MISSING
    if odd := sorted(names.intersection(doubtful)):
        warn(f"{name}: {listing(odd)} counts as a class. If it means no label, remove those rows.")
    first: dict[str, str] = {}
    for path, label in zip(map(str, paths), labels, strict=False):
        other = first.setdefault(path, label)
        if other != label and meaning(other) != meaning(label):
            warn(f"{name} gives some images several labels: {path} is '{other}' and '{label}'.")
            return


def _unwrapped(cell: Any) -> Any:
    """Hugging Face stores an image as its bytes or its path."""
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def _is_image(cell: Any) -> bool:
    return isinstance(cell, bytes | Image.Image) or (arrays.is_array(cell) and cell.ndim > 1)
