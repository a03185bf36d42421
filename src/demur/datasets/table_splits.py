"""What a table's cells and paths say of its splits, whatever its columns are called."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from demur.datasets import names
from demur.datasets.labels import meaning


def holds_splits_alone(cells: Iterable[Any]) -> bool:
    found = set()
    for cell in cells:
        if not (word := isinstance(cell, str) and names.split_word(cell)) or word.rest:
            return False
        found.add(word.split)
    return found > {"train"}


def rows_by_folder(paths: Sequence[Path], classes: Collection[str]) -> dict[str, list[int]] | None:
    """Where some lie in train/, and others in val/ or test/. `classes` are their meanings."""
    folders = {path.parent for path in paths}
    levels = zip(*(folder.parts for folder in folders), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    ways = {folder: folder.parts[shared:] for folder in folders}
    telling = set().union(*ways.values())
    named = names.splits_among(name for name in telling if meaning(name) not in classes)
    split_of = {name: split for split, tied in named.items() for name in tied}
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(paths):
        split = next(filter(None, map(split_of.get, ways[path.parent])), "train")
        rows.setdefault(split, []).append(row)
    return rows if "train" in named and len(rows) > 1 else None


def namesakes(paths: Mapping[int, Path], by_split: Mapping[str, Sequence[int]]) -> list[int]:
    """The rows of a split whose folder is missing, and whose ids start again, so that most of them
    were found as the training rows' own files in train/."""
    own = (paths[row] for row in by_split.get("train", ()))
    taken = {path for path in own if names.split_of(path.parent.name) == "train"}
    held_out = (by_split[split] for split in ("val", "test") if split in by_split)
    return [
        row
        for rows in held_out
        if sum(paths[row] in taken for row in rows) > len(rows) / 2
        for row in rows
    ]
