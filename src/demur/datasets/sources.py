"""Old doors, until their callers have switched."""
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

from demur.datasets.resolve import Data, DataOptions, resolve
from demur.datasets.resolve import SplitName as Part
from demur.datasets.unlabelled import every_image, long_name, named_sets, prediction_inputs

__all__ = ["Data", "Part", "long_name"]


def open_labelled(data, part, data_root=None, group_by_folder=False, classes=()):
    options = DataOptions(data_root, group_by_folder=group_by_folder)
    return resolve(data, options, classes).labelled(part)


def open_perhaps_labelled(data, part, data_root=None, classes=()):
    return resolve(data, DataOptions(data_root), classes).read(part)


def open_validation(data):
    return splits.labelled("val") if "val" in (splits := resolve(data)) else None


def open_unlabelled(data, data_root=None, part="test"):
    return every_image(data, DataOptions(data_root), part)


def open_named(sets, data_root=None):
    return named_sets(sets, DataOptions(data_root))


def open_inputs(inputs, data_root=None):
    return prediction_inputs(inputs, DataOptions(data_root))
