"""Rows of a table, or of its shards, as a set of images."""

from collections.abc import Sequence
from dataclasses import replace

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import counted
from demur.datasets.dataset import Dataset
from demur.datasets.labels import is_unlabelled
from demur.datasets.readers.boxes import by_photo
from demur.datasets.readers.manifest import Manifest
from demur.datasets.spool import Spool

Rows = Sequence[tuple[Manifest, Sequence[int]]]  # of a table, or of several shards


def read_labelled(chosen: Rows, split: str) -> Dataset:
    """Rows without a label are left out, unless none has one."""
    first, chosen = chosen[0][0], [(one, one.with_images(rows)) for one, rows in chosen]
    kept = [(one, [row for row in rows if one.labels[row]]) for one, rows in chosen]
    labels = [one.labels[row][0] for one, rows in kept for row in rows]
    together = by_photo if first.has_parts else lambda dataset: dataset
    if not labels:
        return together(read_rows(chosen))
    for one, rows in kept:
        one.check_labels(rows)
    name = first.table.name if len(chosen) == 1 else f"{first.table.name} and its other shards"
    column = first.label_column
    source = "a column for each class" if column is None else f"'{first.table.header[column]}'"
    say(f"{name}: {counted(len(labels), f'{split} row'.strip())}, labelled by {source}.")
    if count := sum(len(rows) for _, rows in chosen) - len(labels):
        warn(f"Left out {counted(count, 'row')} of {name} without a label (see --unlabelled).")
    return together(read_rows(kept, labels))


def read_rows(chosen: Rows, labels: list[str] | None = None) -> Dataset:
    first, chosen = chosen[0][0], [(one, one.with_images(rows)) for one, rows in chosen]
    if not any(rows for _, rows in chosen):
        raise DemurError(f"{first.table.name} lists no images.")
    sources = (source for one, rows in chosen for source in one.sources(rows))
    groups = None
    if first.group_column is not None:
        groups = [group for one, rows in chosen for group in one.groups(rows)]
    classes = [
        one for one in (labels and first.classes) or () if not is_unlabelled(one, first.options)
    ]
    path = first.table.path
    dataset = Dataset.of(
        path.stem if path else "images",
        Spool(sources) if first.paths is None and not first.has_parts else list(sources),
        labels,
        classes or None,
        groups,
        origin=str((path if len(chosen) == 1 else path.parent).absolute()) if path else None,
    )
    return replace(dataset, is_ordered=bool(classes))
