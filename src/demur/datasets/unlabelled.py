"""DATA whose labels and splits do not matter: unknown sets, and what `predict` takes."""

from collections.abc import Iterator

from demur.base.text import reading_as
from demur.datasets import sources
from demur.datasets.dataset import Dataset
from demur.datasets.options import DEFAULTS, DataOptions
from demur.datasets.resolve import Data, SplitName
from demur.datasets.sources import long_name

__all__ = ["every_image", "long_name", "named_sets", "prediction_inputs"]


def every_image(data: Data, options: DataOptions = DEFAULTS, split: SplitName = "test") -> Dataset:
    with reading_as(options.encoding):
        return sources.open_unlabelled(data, options.data_root, split)


def named_sets(sets: Data, options: DataOptions = DEFAULTS) -> dict[str, Dataset]:
    with reading_as(options.encoding):
        return sources.open_named(sets, options.data_root)


def prediction_inputs(inputs: Data, options: DataOptions = DEFAULTS) -> Iterator[Dataset]:
    found = sources.open_inputs(inputs, options.data_root)
    while True:
        with reading_as(options.encoding):
            dataset = next(found, None)
        if dataset is None:
            return
        yield dataset
