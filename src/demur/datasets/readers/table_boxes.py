"""The boxes that a table's rows give."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from demur.base.messages import say
from demur.base.text import listing
from demur.datasets import columns, names
from demur.datasets.coordinates import (
    BoxColumns,
    Numbers,
    box_columns,
    crops_of,
    format_of,
    numbers_of,
    with_decimal_points,
)
from demur.datasets.readers.cells import bit, parsed
from demur.datasets.readers.tables import Table
from demur.images.boxes import Size
from demur.images.sources import Crop, Whole


@dataclass(frozen=True)
class TableBoxes:
    table: Table
    columns: BoxColumns

    @classmethod
    def of(cls, table: Table) -> "TableBoxes | None":
        if (found := box_columns(table.header, table.name)) is None:
            return None
        if len(found.indices) == 1:  # `box` may as well say where a sample is stored
            cells = map(parsed, table.cells[found.indices[0]])
            are_boxes = any(not isinstance(_spread(cell), str) for cell in cells)
        else:  # classes may be called left, top, right and bottom
            are_boxes = any(None in map(bit, table.texts(index)) for index in found.indices)
        return cls(table, found) if are_boxes else None

    @cached_property
    def numbers(self) -> list[Numbers | None]:
        """None for a row without a box."""
        boxes: list[Numbers | None] = []
        own = [self.table.cells[index] for index in self.columns.indices]
        for row, cells in enumerate(zip(*with_decimal_points(own, self.table.name), strict=True)):
            values = _spread(parsed(cells[0])) if len(cells) == 1 else cells
            is_empty = not any(map(columns.text, values))
            boxes.append(None if is_empty else numbers_of(values, self.table.place(row)))
        return boxes

    def crops(self, rows: Sequence[int], photos: list[Whole], form: str | None) -> list[Crop]:
        """Without a `form`, the columns' names and the photos' sizes decide it."""
        boxes = [box for row in rows if (box := self.numbers[row])]
        named = listing([self.table.header[index] for index in self.columns.indices])
        what = f"{self.table.name}: the boxes in {named}"
        form = form or format_of(photos, boxes, self.columns.formats, what)
        say(f"{what} are read as {form}. Each is an image.")
        return crops_of(photos, boxes, form, self._stated_sizes(rows))

    def _stated_sizes(self, rows: Sequence[int]) -> list[Size | None]:
        keys = list(map(names.key_of, self.table.header))
        sides = [
            self.table.texts(keys.index(key) if key in keys else None)
            for key in ("width", "height")
        ]
        stated = ([side[row].removesuffix(".0") for side in sides] for row in rows)
        return [(int(w), int(h)) if w.isdecimal() and h.isdecimal() else None for w, h in stated]


def _spread(cell: Any) -> Any:
    """The numbers of a box that one cell holds; or else its text."""
    if isinstance(cell, Mapping) and (named := box_columns(list(map(str, cell)), "A cell")):
        return [list(cell.values())[index] for index in named.indices]
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return list(cell)
    parts = re.split(r"[\s,;]+", columns.text(cell).strip("[]() "))
    return parts if len(parts) == 4 else columns.text(cell)
