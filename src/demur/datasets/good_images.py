"""Old doors, until their callers have switched."""
# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors

from demur.datasets.sources import open_labelled


def open_for(name, data, part, data_root=None):
    return open_labelled(data, part, data_root, classes=[name])


def open_to_test(classes, data, data_root=None):
    return open_labelled(data, "test", data_root, classes=classes)
