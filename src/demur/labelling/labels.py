"""The labels given so far. Each change is on disk before it counts, and can be undone."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.text import counted, printable
from demur.datasets.labels import meaning, tidy
from demur.labelling import table
from demur.labelling.table import REFUSED

Change = Mapping[int, str | None]  # for each image's number: a class, REFUSED or no label
Stamp = tuple[int, int, int] | None  # of the file, from before it was read
LONGEST_NAME = 200


class Labels:
    """The file is the truth. Rows that another program adds to it, and rows of images that are
    not here now, are kept."""

    def __init__(self, path: Path, images: Sequence[Path], classes: Sequence[str] = ()) -> None:
        self.path, self._cells = path, table.cells_for(images, path)
        self._numbers = {cell: number for number, cell in enumerate(self._cells)}
        self._fixed, self._seen_classes = list(classes), dict.fromkeys(classes)
        self._undo: list[Change] = []
        self._redo: list[Change] = []
        self._take(self._stamp_now(), table.read(path, self._numbers))

    @property
    def classes(self) -> list[str]:
        """In order of first use, so that a class keeps its key on the page."""
        used = {*self._fixed, *self.of.values()} - {REFUSED}
        return [name for name in self._seen_classes if name in used]

    @property
    def named(self) -> dict[int, str]:
        return {number: name for number, name in self.of.items() if name != REFUSED}

    @property
    def about_absent(self) -> str:
        """A sentence on the rows whose images are not here, if there are any."""
        absent = [cell for cell in self._rows if cell not in self._numbers]
        if not absent:
            return ""
        return (
            f"Left out {counted(len(absent), 'row')} of {self.path.name} without an image here, "
            f"such as {printable(absent[0])}. If files were renamed, change their paths there."
        )

    @property
    def can_undo(self) -> bool:
        return bool(self._undo)

    @property
    def can_redo(self) -> bool:
        return bool(self._redo)

    def having(self, name: str) -> list[int]:
        return [number for number, own in self.of.items() if own == name]

    def class_called(self, text: str, but: str | None = None) -> str:
        """An existing class, if `train` would take the text for another spelling of it."""
        name = tidy(text)
        if not name or len(name) > LONGEST_NAME or printable(name) != name:
            raise DemurError(f"A name takes 1 to {LONGEST_NAME} characters that can be printed.")
        others = [one for one in self.classes if one != but]
        same = [one for one in others if meaning(one) == meaning(name)]
        return name if name in same or not same else same[0]

    def give(self, numbers: Iterable[int], label: str | None) -> None:
        if before := self._apply(dict.fromkeys(numbers, label)):
            self._undo.append(before)
            self._redo.clear()

    def rename(self, old: str, text: str) -> str:
        """Under the name of another class, the two are merged."""
        if old in self._fixed:
            raise DemurError(
                f"'{old}' is a class of the model that is taught, which keeps its earlier images "
                "under that name. To move these images alone, give them the other name."
            )
        if not old or not (numbers := self.having(old)):
            raise DemurError(f"No image here is labelled '{old}'.")
        if (name := self.class_called(text, but=old)) not in self.classes:
            order = [one for one in self._seen_classes if one != name]
            order.insert(order.index(old), name)
            self._seen_classes = dict.fromkeys(order)
        self.give(numbers, name)
        return name

    def undo(self) -> list[int]:
        """Returns the images that changed."""
        return self._step(self._undo, self._redo)

    def redo(self) -> list[int]:
        return self._step(self._redo, self._undo)

    def refresh(self) -> None:
        if self.path.exists() and self._stamp != (stamp := self._stamp_now()):
            self._take(stamp, table.read(self.path, self._numbers))

    def _step(self, source: list[Change], target: list[Change]) -> list[int]:
        if not source:
            return []
        target.append(self._apply(source[-1]))
        return list(source.pop())

    def _apply(self, change: Change) -> Change:
        """Returns the change that takes it back."""
        with table.locked(self.path):
            self.refresh()
            before = {n: self.of.get(n) for n, new in change.items() if new != self.of.get(n)}
            if before:
                rows = self._rows | {self._cells[number]: change[number] for number in before}
                kept = {cell: label for cell, label in rows.items() if label is not None}
                table.write(self.path, kept)
                self._take(self._stamp_now(), kept)
        return before

    def _take(self, stamp: Stamp, rows: dict[str, str]) -> None:
        self._rows, self._stamp = rows, stamp
        self.of = {self._numbers[cell]: one for cell, one in rows.items() if cell in self._numbers}
        self._seen_classes |= dict.fromkeys(self.of.values())

    def _stamp_now(self) -> Stamp:
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
