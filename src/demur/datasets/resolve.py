"""Any kind of DATA, as its splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from demur.base.text import reading_as
from demur.datasets import good_images, sources
from demur.datasets.dataset import Dataset
from demur.datasets.options import DEFAULTS, DataOptions
from demur.datasets.sources import Data

__all__ = ["Data", "DataOptions", "SplitName", "Splits", "resolve"]
SplitName = Literal["train", "val", "test"]


@dataclass(frozen=True)
class Splits:
    data: Data
    options: DataOptions
    classes: Sequence[str]

    def __contains__(self, split: SplitName) -> bool:
        """Whether the data itself has this split."""
        if sources._is_benchmark(self.data):
            return split != "val" and ":" not in self.data
        with reading_as(self.options.encoding):
            return split in sources._layout(self.data, sources.Explorer()).readers

    def read(self, split: SplitName) -> Dataset:
        """That split, or all of data that has none. It may lack labels."""
        root, by_folder = self.options.data_root, self.options.group_by_folder
        with reading_as(self.options.encoding):
            if len(self.classes) == 1:
                return good_images.open_for(self.classes[0], self.data, split, root)
            return sources.open_perhaps_labelled(self.data, split, root, by_folder, self.classes)

    def labelled(self, split: SplitName) -> Dataset:
        dataset = self.read(split)
        dataset.required_labels()
        return dataset


def resolve(data: Data, options: DataOptions = DEFAULTS, classes: Sequence[str] = ()) -> Splits:
    return Splits(data, options, classes)
