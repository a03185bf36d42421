"""Tables that list images, with their labels, groups and splits."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import canonical, counted, listing, spreadsheet_safe
from demur.datasets import columns, names
from demur.datasets.dataset import WHOLE
from demur.datasets.labels import MISSING, is_unlabelled, meaning, tidy
from demur.datasets.locating import locate
from demur.datasets.options import DataOptions
from demur.datasets.readers.cells import bit, is_image, parsed, unwrapped
from demur.datasets.readers.table_boxes import TableBoxes
from demur.datasets.readers.tables import NoImageColumnError, Table
from demur.datasets.table_splits import holds_splits_alone, namesakes, rows_by_folder
from demur.images import arrays
from demur.images.frames import Frame, clip_of
from demur.images.image_files import SUFFIXES as IMAGE_SUFFIXES
from demur.images.sources import Source, Whole

_FRAME = re.compile("frame(index|idx|id|number|num|no|nr)?")
_FRAME_RANGE = re.compile("(start|end|first|last|stop)frame|frame(start|end|stop)")


class Manifest:
    """A column is looked at when it is first needed: `predict` has no quarrel with the labels."""

    def __init__(self, table: Table, options: DataOptions) -> None:
        self.is_typed = table.header == columns.LABELLING  # on the labelling page
        self.is_predictions = "p_value" in table.header  # demur's own
        if self.is_typed and options.unlabelled is None:
            options = replace(options, unlabelled="")  # a person typed these, so NA is a class
        self.table, self.options = table, options
        self.rows = range(len(table.numbers))
        self.named_split = names.split_of(table.path.stem) if table.path else None
        # Roboflow's other columns are all classes, whatever they are called.
        self._is_roboflow = table.path is not None and table.path.name == "_classes.csv"
        if (column := self._one_of(self._matching("path"), "path")) is None:
            raise NoImageColumnError(table.name, options)
        self._folder = table.path.parent if table.path else None
        if options.path_column is None and self.first_text(column).isdecimal():
            # Beside files' names, a number counts the rows, though it may match another file.
            named = filter(self._names_files, columns.path_columns(table.header))
            column = next(named, column)
        self.path_column = column

    @cached_property
    def label_column(self) -> int | None:
        """Several may only say the same, as `class_id` and `class_name` do."""
        found = self._matching("label")
        if len(found) > 1:
            values = {index: texts for index in found if any(texts := self.table.texts(index))}
            distinct = len(set(zip(*values.values(), strict=True)))
            found = sorted(values, key=lambda index: "".join(values[index]).isdecimal())
            if all(len(set(texts)) == distinct for texts in values.values()):
                found = found[:1]
        if len(self._other_columns) == 1 and not self._one_hot:
            # As in `id,has_cactus`. Captions and measurements do not repeat.
            distinct = len(set(self.table.texts(self._other_columns[0])))
            found = self._other_columns if 2 <= distinct <= len(self.rows) / 2 else []
        return self._one_of(found, "label")

    @property
    def has_named_labels(self) -> bool:
        return bool(self._matching("label") or self._one_hot)

    @property
    def has_groups(self) -> bool:
        return bool(self._matching("group"))

    @cached_property
    def group_column(self) -> int | None:
        return self._one_of(self._matching("group"), "group")

    @cached_property
    def split_column(self) -> int | None:
        """One such as `dataset` or `phase` counts only if it names a split somewhere."""
        found = self._matching("split")
        if self.options.split_column is None:
            header = list(map(names.key_of, self.table.header))
            found = [
                index
                for index in found
                if header[index] == "split"
                or any(map(names.split_of, set(self.table.texts(index))))
            ] or [index for index in range(len(header)) if self._flagged_split(index)]
            others = sorted({*range(len(header))} - {self.path_column, *self._matching("label")})
            found = found or [one for one in others if holds_splits_alone(self.table.cells[one])]
        return self._one_of(found, "split")

    @cached_property
    def classes(self) -> list[str] | None:
        """Their names in order, where the table declares them."""
        if self.label_column is None:
            return list(self._one_hot) or None
        declared = self.table.class_names.get(self.table.header[self.label_column])
        return declared and list(map(tidy, declared))

    @cached_property
    def labels(self) -> list[list[str]]:
        """For each row, all that it has."""
        absent = {one for one in set().union(*self._written) if is_unlabelled(one, self.options)}
        return [[label for label in labels if label not in absent] for labels in self._written]

    @cached_property
    def rows_by_split(self) -> dict[str, list[int]]:
        """By the split column, if it tells rows apart."""
        if (column := self.split_column) is None or len(set(self.table.texts(column))) < 2:
            return {WHOLE: list(self.rows)}
        name = self.table.header[column]
        if self.options.split_column is None and names.key_of(name) == "isvalid":
            raise DemurError(
                f"{self.table.name}: '{name}' could mark the validation images, or those that "
                f'passed a check. Give --split-column {name}, or --split-column "".'
            )
        has_labels = WHOLE in self._rows_by_split and any(self.labels)
        by_split = dict(self._rows_by_split)
        for row in (unsplit := by_split.pop(WHOLE, [])):
            if self.labels[row] or not has_labels:
                raise DemurError(
                    f"{self.table.place(row)}: the split '{self.table.texts(column)[row]}' is not "
                    f"train, val or test. If '{name}' is no split, give --split-column \"\"."
                )
        if unsplit:  # still to be labelled; training counts them, and leaves them out
            by_split["train"] = by_split.get("train", []) + unsplit
        return by_split

    @cached_property
    def rows_by_folder(self) -> dict[str, list[int]] | None:
        """For a file that says nothing of splits, but lists images in train/ and val/ or test/."""
        is_open = self.split_column is None and self.options.split_column is None
        is_chosen = self.named_split or self.is_typed
        if is_chosen or not (is_open and self.table.path and self.paths):
            return None
        found = rows_by_folder(self.paths, {meaning(one) for own in self.labels for one in own})
        if found:
            counts = ", ".join(f"{len(rows):,} for {split}" for split, rows in found.items())
            say(f'{self.table.name}: by their folders, {counts}. --split-column "" takes all.')
        return found

    @cached_property
    def paths(self) -> list[Path] | None:
        """None where the table holds the images themselves."""
        cells = self.table.cells[self.path_column]
        if any(is_image(unwrapped(cell)) for cell in cells):
            return None
        written = [self._unguarded(columns.text(unwrapped(cell))) for cell in cells]
        folder = self._folder
        is_labelled = self.has_named_labels or self.label_column is not None
        found: dict[int, Path] = {}
        for split, rows in self._rows_by_split.items():
            own = split or self.named_split or ("train" if is_labelled else "test")
            paths = locate(self.table.name, folder, [written[row] for row in rows], own)
            found |= zip(rows, paths, strict=True)
        if folder and self._frame_column is None and self.boxes is None:
            found |= {row: folder / written[row] for row in namesakes(found, self._rows_by_split)}
        return [found[row] for row in self.rows]

    @cached_property
    def boxes(self) -> TableBoxes | None:
        is_whole = self.options.box_format == "none" or self._is_roboflow
        return None if is_whole else TableBoxes.of(self.table)

    def with_images(self, rows: Sequence[int]) -> list[int]:
        """In a table of boxes, a row without one says that its photo shows nothing."""
        kept = [row for row in rows if self.boxes is None or self.boxes.numbers[row]]
        if count := len(rows) - len(kept):
            warn(f"Left out {counted(count, 'row')} of {self.table.name} without a box.")
        return kept

    @cached_property
    def has_parts(self) -> bool:
        """Whether its rows are boxes or frames."""
        return self.boxes is not None or any(frame is not None for frame in self._frames)

    def sources(self, rows: Sequence[int]) -> Iterable[Source]:
        if not self.has_parts or not rows:
            return self._files(rows)
        known: dict[object, Whole] = {}  # one object for each photo, which is then decoded once
        photos = []
        for row, file in zip(rows, self._files(rows), strict=True):
            key = file if isinstance(file, Path | bytes) else id(file)
            photos.append(known.setdefault((key, self._frames[row]), self._frames[row] or file))
        form = self.options.box_format or ("xywh" if self.is_predictions else None)
        return self.boxes.crops(rows, photos, form) if self.boxes else photos

    @cached_property
    def _frames(self) -> list[Frame | None]:
        """For the rows that name a file of many frames, and one of those."""
        frames: list[Frame | None] = [None] * len(self.rows)
        if self._frame_column is None or self.paths is None:
            return frames
        clip_at = cache(clip_of)
        for row, number in enumerate(self.table.texts(self._frame_column)):
            if number and (clip := clip_at(self.paths[row])):
                if not (number := number.removesuffix(".0")).isdecimal():
                    raise DemurError(f"{self.table.place(row)}: '{number}' is no frame's number.")
                frames[row] = Frame(clip, int(number))
        return frames

    @property
    def _frame_column(self) -> int | None:
        keys = map(names.key_of, self.table.header)
        return next((index for index, key in enumerate(keys) if _FRAME.fullmatch(key)), None)

    def _files(self, rows: Sequence[int]) -> Iterator[Whole]:
        wanted, table = set(rows), self.table
        for row, cell in enumerate(map(unwrapped, table.cells[self.path_column])):
            if row not in wanted:
                continue
            if is_image(cell):
                yield arrays.as_image(cell, table.place(row)) if arrays.is_array(cell) else cell
            elif not (name := columns.text(cell)) or "\n" in name:
                fault = "spans lines. Is a quote open?" if name else "is empty."
                raise DemurError(f"{table.place(row)}: the path {fault}")
            elif self.paths is None:
                yield (self._folder or Path()) / name
            else:
                yield self.paths[row]

    def groups(self, rows: Sequence[int]) -> list[str]:
        values = self.table.texts(self.group_column)
        named = [value for value in values if value]
        if values[0] and 1 < len(set(named)) == len(named) <= len(values) / 2:
            raise DemurError(
                f"{self.table.name} names each group once, and leaves the rows below empty, as "
                'merged cells do. Fill in every row\'s group, or give --group-column "".'
            )
        return ["" if values[row] in MISSING else canonical(values[row]) for row in rows]

    def check_labels(self, rows: Sequence[int]) -> None:
        """Stop unless each of these rows gives its image one sure class."""
        table = self.table
        has_ranges = any(_FRAME_RANGE.fullmatch(names.key_of(name)) for name in table.header)
        by_image: dict[object, dict[str, str]] = {}
        for row in rows:
            box = self.boxes and self.boxes.numbers[row]
            image = (self.paths[row], self._frames[row], box) if self.paths else row
            is_part = image in by_image or has_ranges
            if is_part and self.paths and not self.has_parts and clip_of(self.paths[row]):
                raise DemurError(
                    f"{table.place(row)} seems to label a part of {self.paths[row].name}. Give "
                    "each frame a row, with its number in a column 'frame'. To take whole "
                    "files, list each once, without columns of frames."
                )
            labels = by_image.setdefault(image, {})
            labels |= {meaning(label): label for label in self.labels[row]}
            if len(labels) > 1:
                raise DemurError(
                    f"{table.place(row)}: the image has several labels, "
                    f"{listing(list(labels.values()))}, but takes one class."
                )
        written = set().union(*self._written) - {""}
        marks = {"None", "?", "-", *["-1"] * ({"0", "1"} <= written)}
        doubtful = sorted(
            one for one in written & marks if meaning(one) not in self.options.is_class
        )
        if doubtful and self.classes is None and self.options.unlabelled is None:
            sure = sorted(one for one in written if is_unlabelled(one, self.options))
            raise DemurError(
                f"{table.name}: {listing(doubtful)} could be a class, or mean no label. Set "
                f'--unlabelled to "{",".join(sure + doubtful)}" to leave those rows out, or to '
                f'"{",".join(sure)}" to learn it.'
            )

    def _matching(self, role: str) -> list[int]:
        header = self.table.header[:1] if self._is_roboflow else self.table.header
        return columns.matching(header, role, self.options)

    def _one_of(self, found: list[int], role: str) -> int | None:
        return columns.one_of(found, self.table.name, self.table.header, role, self.options)

    def _names_files(self, column: int) -> bool:
        if not self.first_text(column).lower().endswith(tuple(IMAGE_SUFFIXES)):
            return False
        found = locate(
            self.table.name, self._folder, self.table.texts(column), self.named_split or ""
        )
        return any(map(os.path.lexists, found))

    def first_text(self, column: int) -> str:
        cell = next(iter(self.table.cells[column]), "")
        return "" if is_image(unwrapped(cell)) else columns.text(cell)

    def _flagged_split(self, column: int) -> str | None:
        """The split whose rows a column such as `is_test` marks."""
        key = names.key_of(self.table.header[column])
        is_flag = key.startswith("is") and not self._is_roboflow
        return names.split_of(key.removeprefix("is")) if is_flag else None

    @cached_property
    def _rows_by_split(self) -> dict[str, list[int]]:
        """Rows of no known split are under WHOLE."""
        values = self.table.texts(self.split_column)
        splits = {value: names.split_of(value) for value in set(values)}
        if self.split_column is not None and (flagged := self._flagged_split(self.split_column)):
            sides = {True: flagged, False: "test" if flagged == "train" else "train", None: None}
            splits = {value: sides[bit(value)] for value in splits}
        rows: dict[str, list[int]] = {}
        for row, value in enumerate(values):
            rows.setdefault(splits[value] or WHOLE, []).append(row)
        return rows

    @cached_property
    def _written(self) -> list[list[str]]:
        """Each row's labels, with any that mean no label."""
        if self.label_column is not None:
            return [self._labels_in(*one) for one in enumerate(self.table.cells[self.label_column])]
        return [[name for name, bits in self._one_hot.items() if bits[row]] for row in self.rows]

    @cached_property
    def _other_columns(self) -> list[int]:
        """Where no column is called a label, those that could hold one."""
        if self._matching("label") or self.options.label_column is not None:
            return []
        taken = (self.path_column, self.split_column, *self._matching("group"))
        taken += (self._frame_column, *(self.boxes.columns.indices if self.boxes else ()))
        return [
            index
            for index, name in enumerate(self.table.header)
            if index not in taken and name and not name.startswith("Unnamed: ")
        ]

    @cached_property
    def _one_hot(self) -> dict[str, list[bool]]:
        found = {}
        for index in self._other_columns:
            if None not in (bits := list(map(bit, self.table.texts(index)))):
                found[tidy(self.table.header[index])] = list(map(bool, bits))
        return found if len(found) > 1 or self._is_roboflow else {}

    def _labels_in(self, row: int, cell: Any) -> list[str]:
        cell = parsed(cell.tolist() if hasattr(cell, "tolist") else cell)
        cell = cell.get("choices", cell) if isinstance(cell, Mapping) else cell  # Label Studio's
        values = list(cell) if isinstance(cell, list | tuple | set) else [cell]
        if any(isinstance(value, Mapping | list) for value in values):
            raise DemurError(
                f"{self.table.place(row)}: the label is JSON, as for boxes or outlines, and not "
                "one class. Export it as COCO, or name another column with --label-column."
            )
        if len(values) > 1 and values.count(1) == 1 == len(values) - values.count(0):
            values = [values.index(1)]
        if (declared := self.classes) is not None:  # -1 is Hugging Face's "no label"
            return [declared[int(value)] for value in values if value in range(len(declared))]
        return [tidy(self._unguarded(columns.text(value))) for value in values]

    def _unguarded(self, text: str) -> str:
        """As it was before `predict` made it safe for a spreadsheet."""
        is_guarded = self.is_predictions and spreadsheet_safe(text[1:]) == text
        return text[1:] if is_guarded else text
