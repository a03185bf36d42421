"""What a user may say about DATA, to overrule each of demur's guesses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from demur.base.errors import unknown_name
from demur.base.text import check_encoding

LAYOUTS: tuple[str, ...] = ("table", "coco", "voc", "yolo")
LAYOUTS += ("splits", "class-splits", "batches", "classes")
LAYOUTS += ("splits/table", "splits/batches", "splits/classes")  # and what is inside each split


@dataclass(frozen=True)
class DataOptions:
    """None leaves a choice to demur. A column called "" says that the table has none."""

    data_root: str | None = None
    encoding: str | None = None
    layout: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    unlabelled: str | None = None  # the labels that mean "no label", separated by commas
    every: int = 1  # one frame in so many is taken
    box_format: str | None = None
    group_by_folder: bool = False  # a class's subfolders are groups, as `--folds group` says
    # For a role, the column that a model was trained with. It counts in a table that has it.
    usual_columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    # By their meaning: a model's classes, and the labels that it was told are none.
    is_class: Mapping[str, bool] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.layout is not None and self.layout not in LAYOUTS:
            raise unknown_name("layout", self.layout, LAYOUTS)

    def column(self, role: str) -> str | None:
        return getattr(self, f"{role}_column")

    @classmethod
    def of(cls, training: Any) -> "DataOptions":
        """Those among a run's `TrainOptions`."""
        shared = {one.name for one in fields(cls)} & {one.name for one in fields(training)}
        given = {name: getattr(training, name) for name in shared}
        return cls(**given, group_by_folder=training.folds == "group")


DEFAULTS = DataOptions()
