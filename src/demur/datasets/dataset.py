"""A set of images, with or without labels, not yet decoded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from demur.base.errors import DemurError, NoLabelsError
from demur.datasets.labels import encode, positions_among
from demur.images.sources import NamedBytes, Source, part_of, path_of, whole_of

if TYPE_CHECKING:
    from demur.datasets.readers.archives import Archive

WHOLE = ""  # in place of a split's name, for data that has no splits


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    items: Sequence[Source] | np.ndarray
    rows: np.ndarray  # which items belong to the set, so that a subset copies no pixels
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    groups: np.ndarray | None = None  # "" where a row has none
    origin: str | None = None  # the DATA that opens this set again
    is_ordered: bool = False  # the data itself declares the order of `classes`
    archive: "Archive | None" = None  # so that files are named by their place in it

    @classmethod
    def of(
        cls,
        name: str,
        items: Sequence[Source] | np.ndarray,
        labels: Iterable[Any] | None = None,
        classes: Sequence[str] | None = None,
        groups: Sequence[str] | None = None,
        origin: str | None = None,
    ) -> "Dataset":
        """`labels` are class names, or positions in `classes` where that is given."""
        indices, names = (None, ()) if labels is None else encode(name, labels, classes, len(items))
        for what, column in (("labels", indices), ("groups", groups)):
            if column is not None and len(column) != len(items):
                raise DemurError(f"{name} has {len(items)} images but {len(column)} {what}.")
        grouping = None if groups is None else np.array(groups, dtype=object)
        return cls(name, items, np.arange(len(items)), indices, names, grouping, origin)

    def __len__(self) -> int:
        return len(self.rows)

    def source(self, index: int) -> Source:
        source = self.items[self.rows[index]]
        if self.archive and (path := path_of(source)):
            self.archive.restore(path)
        return source

    def path(self, index: int) -> str:
        """As `file`, with the frame or box in it."""
        return f"{self.file(index)}{part_of(self.items[self.rows[index]])}"

    def file(self, index: int) -> str:
        """The file's path, or the set's name and the image's position in it."""
        source = self.items[self.rows[index]]
        if path := path_of(source):
            if self.archive and path.is_relative_to(self.archive.folder):
                return str(self.archive.file / path.relative_to(self.archive.folder))
            return str(path)
        is_alone = len(self.items) == 1 and self.origin is None
        place = self.name if is_alone else f"{self.origin or self.name}[{self.rows[index]}]"
        is_opened = isinstance(whole := whole_of(source), Image.Image | NamedBytes)
        opened_from = getattr(whole, "filename", "") if is_opened else ""
        return str(opened_from or place)

    def are_frames(self) -> np.ndarray:
        if not isinstance(items := self.items, list):
            return np.zeros(len(self), bool)
        return np.array([part_of(items[row]).frame is not None for row in self.rows], bool)

    def group_numbers(self) -> np.ndarray:
        """The same for the rows of one group. A row without a group has its own."""
        if self.groups is None:
            return np.arange(len(self))
        numbers = np.unique(self.groups.astype(str), return_inverse=True)[1]
        return np.where(self.groups == "", -1 - np.arange(len(self)), numbers)

    def subset(self, indices: np.ndarray) -> "Dataset":
        return replace(
            self,
            rows=self.rows[indices],
            labels=None if self.labels is None else self.labels[indices],
            groups=None if self.groups is None else self.groups[indices],
            origin=None,
        )

    def only_classes(self, names: Iterable[str]) -> "Dataset":
        wanted = set(names)
        kept = tuple(name for name in self.classes if name in wanted)
        labels = self.labels_among(kept)
        return replace(self, labels=labels, classes=kept).subset(np.flatnonzero(labels >= 0))

    @property
    def names_no_class(self) -> bool:
        """The one folder in a zip says no more than if it had been given itself."""
        if self.archive and len(self.classes) == 1:
            return (self.archive.folder / self.classes[0]).is_dir()
        return self.labels is None

    def as_one_class(self, name: str) -> "Dataset":
        return replace(self, labels=np.zeros(len(self), np.int64), classes=(name,))

    def required_labels(self) -> np.ndarray:
        if self.labels is None:
            raise NoLabelsError(
                f"{self.origin or self.name} has no labels. Put each class in its own folder, "
                "or give a table with a 'label' column (--path-column and --label-column name "
                "others), or an .npz with `labels`."
            )
        return self.labels

    def classes_not_among(self, classes: Sequence[str]) -> list[str]:
        positions = positions_among(self.classes, classes)
        return [name for name, found in zip(self.classes, positions, strict=True) if found < 0]

    def labels_among(self, classes: Sequence[str]) -> np.ndarray:
        """Each label's position in another list of classes, matched by name; -1 if absent."""
        return positions_among(self.classes, classes)[self.required_labels()]
