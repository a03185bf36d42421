"""How a folder is laid out: where its parts are, and where their labels."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import canonical, listing
from demur.datasets import part_names
from demur.datasets.dataset import Dataset
from demur.datasets.labels import meaning
from demur.datasets.readers import folders, tables
from demur.datasets.readers.manifest import WHOLE, Manifest, Rows, read_rows
from demur.images.image_files import looks_like_image

_NOT_LABELS = re.compile("submission|prediction", re.IGNORECASE)
_SOUNDS_LIKE_LABELS = re.compile("label|metadata|train|annot|truth|^_classes", re.IGNORECASE)
_CONVENTIONAL = ("metadata", "_classes")  # Hugging Face's and Roboflow's


@dataclass(frozen=True)
class Layout:
    name: str
    readers: Mapping[str, Callable[[], Dataset]]  # for each part, or for WHOLE
    doubts: list[str] = field(default_factory=list)

    def read(self, part: str) -> Dataset:
        for doubt in self.doubts:
            warn(doubt)
        if part in self.readers or WHOLE in self.readers:
            return self.readers[part if part in self.readers else WHOLE]()
        if part == "test" and "val" in self.readers:
            warn(f"{self.name} has no test/; using val/, on which the threshold may have been set.")
            return self.readers["val"]()
        raise DemurError(
            f"{self.name} has {' and '.join(f'{name}/' for name in self.readers)} but no {part}/. "
            "Name the folder of class folders, or the table, that you mean."
        )


def layout_of_table(table: tables.Table) -> Layout:
    manifest = Manifest(table)
    parts = manifest.rows_by_part
    return Layout(table.name, {p: partial(read_rows, [Rows(manifest, parts[p])]) for p in parts})


def table_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.glob("*")
        if path.suffix.lower() in tables.SUFFIXES
        and not (folders.is_clutter(path.name) or path.name.startswith("~$"))
        and not _NOT_LABELS.search(path.name)
        and path.is_file()
    )


@dataclass(frozen=True)
class Explorer:
    group_by_folder: bool = False
    classes: Collection[str] = ()  # a lone folder of one of these names is no wrapper

    def layout(self, folder: Path) -> Layout:
        inner = _with_content(folder)
        parts = folders.part_folders(inner)
        manifests, doubts = _manifests_in(folder, inner, parts)
        if manifests:
            readers = _part_readers(manifests, parts)
            if WHOLE not in readers:
                readers = self._folder_readers(parts) | readers
            return Layout(str(folder), readers, doubts)
        found = self._layout_by_folders(folder, inner, parts)
        return replace(found, doubts=doubts + found.doubts)

    def _layout_by_folders(
        self, folder: Path, inner: list[Path], parts: dict[str, list[Path]]
    ) -> Layout:
        named = [path for paths in parts.values() for path in paths]
        others = [path for path in inner if path not in named]
        strangers = [path for path in others if not folders.is_unlabelled_part(path)]
        # A class may be called "train": a part has labels, and other parts or nothing beside it.
        is_split = len(parts) > 1 or ("train" in parts and not strangers)
        if is_split and any(map(_has_structure, parts.get("train", named))):
            left_out = f"Left out folders beside the splits of {folder}: "
            doubts = [f"{left_out}{listing([p.name for p in strangers])}."] if strangers else []
            return Layout(str(folder), self._folder_readers(parts), doubts)
        if len(parts) > 1 and not strangers:
            raise DemurError(
                f"{listing([path.name for path in named])} in {folder} are splits, not classes, "
                "and have no labels. Put class folders in them, or add a CSV of path and label."
            )
        may_be_wrapper = len(inner) == 1 and canonical(inner[0].name) not in self.classes
        if may_be_wrapper and _has_structure(inner[0]):
            return self.layout(inner[0])
        read = partial(folders.read_classes, folder, folder.name, self.group_by_folder)
        if places := _parts_inside_classes(inner):
            readers = {part: partial(read, places[part]) for part in places}
            return Layout(str(folder), readers, _beside_the_parts(inner, places))
        return Layout(str(folder), {WHOLE: read})

    def _folder_readers(self, parts: dict[str, list[Path]]) -> dict[str, Callable[[], Dataset]]:
        return {part: partial(self._read_part, part, paths) for part, paths in parts.items()}

    def _read_part(self, part: str, paths: list[Path]) -> Dataset:
        if len(paths) > 1:
            _refuse_tie(part, paths)
        return self.layout(paths[0]).read(part)


def _with_content(folder: Path) -> list[Path]:
    def is_content(path: Path) -> bool:
        return path.suffix.lower() == ".parquet" or looks_like_image(path)

    def has_content(inner: Path) -> bool:
        # Images nearly always come first, so the sorted walk is seldom needed.
        with os.scandir(inner) as found:
            first = next((one for one in found if not folders.is_clutter(one.name)), None)
        if first is not None and is_content(Path(first.path)):
            return True
        return any(map(is_content, folders.files_below(inner)))

    try:
        return list(filter(has_content, folders.subfolders(folder)))
    except OSError as error:
        raise DemurError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _has_structure(folder: Path) -> bool:
    """Whether it holds more than images, and so may hold their labels."""
    if _with_content(folder):
        return True
    return any(
        path.suffix == ".parquet" or _SOUNDS_LIKE_LABELS.search(path.name) or _is_manifest(path)
        for path in table_files(folder)
    )


def _is_manifest(path: Path) -> bool:
    try:
        return Manifest(tables.read_table(path)).has_labels
    except DemurError:
        return False


def _parts_inside_classes(class_folders: list[Path]) -> dict[str, dict[Path, Path]]:
    """For `cat/train`, `cat/test`, `dog/train`, ...: each part's folder in each class."""
    places: dict[str, dict[Path, Path]] = {}
    for class_folder in class_folders:
        parts = folders.part_folders(folders.subfolders(class_folder))
        if "train" not in parts:
            return {}
        for part, paths in parts.items():
            if len(paths) > 1:
                _refuse_tie(part, paths)
            places.setdefault(part, {})[class_folder] = paths[0]
    return places if len(places) > 1 else {}


def _beside_the_parts(class_folders: list[Path], places: dict[str, dict[Path, Path]]) -> list[str]:
    used = {path for place in places.values() for path in place.values()}
    unused = [
        str(path)
        for class_folder in class_folders
        for path in folders.entries(class_folder)
        if path not in used and (path.is_dir() or looks_like_image(path))
    ]
    return [f"Left out what is in no split of its class: {listing(unused, 4)}."] if unused else []


def _manifests_in(
    folder: Path, inner: list[Path], parts: dict[str, list[Path]]
) -> tuple[list[Manifest], list[str]]:
    """The tables that label the folder's images, unless its class folders do; and any doubts."""
    named = {path for paths in parts.values() for path in paths}
    classes = [p.name for p in inner if p not in named and not part_names.is_container(p.name)]
    has_classes = len(classes) > 1 or any(map(folders.subfolders, parts.get("train", [])))
    manifests, doubts = [], []
    for path in table_files(folder):
        sounds_right = path.suffix == ".parquet" or _SOUNDS_LIKE_LABELS.search(path.name)
        try:
            manifest = Manifest(tables.read_table(path))
            if _labels_images_here(manifest, has_classes):
                manifests.append(manifest)
        except DemurError as error:
            if sounds_right and len(inner) < 2 and not any(map(folders.subfolders, inner)):
                raise
            if sounds_right or not has_classes:
                doubts.append(f"Left out a table that cannot be used: {error}")
    agreement = [_agreement_with_folders(manifest) for manifest in manifests]
    splits_them = any(WHOLE not in one.rows_by_part for one in manifests) or (
        not parts and len({one.named_part for one in manifests} - {None}) > 1
    )
    if splits_them or not manifests or any(_is_conventional(one) for one in manifests):
        return ([] if min(agreement, default=1) == 1 and not splits_them else manifests), doubts
    if min(agreement) >= 0.5:
        if min(agreement) < 1:
            name = manifests[agreement.index(min(agreement))].table.name
            doubts.append(
                f"The classes are the folders, but {name} labels some images otherwise. To use "
                "its labels, give that file as the data."
            )
        return [], doubts
    if len(classes) > 1 and not parts and not any(one.named_part for one in manifests):
        raise DemurError(
            f"{folder} has both class folders ({listing(classes, 4)}) and other labels, in "
            f"{manifests[agreement.index(min(agreement))].table.name}. Give that file as the "
            "data, or move it away."
        )
    return manifests, doubts


def _is_conventional(manifest: Manifest) -> bool:
    return manifest.table.path is not None and manifest.table.path.stem in _CONVENTIONAL


def _labels_images_here(manifest: Manifest, has_classes: bool) -> bool:
    # Beside class folders, a column of another name is more likely a note than the label.
    is_named = "label" in manifest.columns or manifest.is_one_hot
    if not manifest.has_labels or (has_classes and not is_named):
        return False
    return manifest.paths is None or any(map(os.path.lexists, manifest.paths))


def _agreement_with_folders(manifest: Manifest) -> float:
    """The share of rows whose label only says again which folder the image is in."""
    if manifest.paths is None or manifest.table.path is None:
        return 0
    depth = len(manifest.table.path.parent.parts)
    rows = [
        (path.parts[depth:-1], labels[0])
        for path, labels in zip(manifest.paths, manifest.labels, strict=True)
        if labels
    ]
    pairs = {(above[-1:], label) for above, label in rows}
    places, labels = (set(side) for side in zip(*pairs, strict=True))
    if len(pairs) == len(places) == len(labels) > 1:
        return 1
    return sum(meaning(label) in map(meaning, above) for above, label in rows) / len(rows)


def _part_readers(
    manifests: list[Manifest], parts: dict[str, list[Path]]
) -> dict[str, Callable[[], Dataset]]:
    if any(one.named_part == "train" for one in manifests):
        manifests = [one for one in manifests if one.named_part]
    chosen: dict[str, list[Rows]] = {}
    for manifest in manifests:
        for part, rows in _rows_by_part(manifest, parts).items():
            chosen.setdefault(part, []).append(Rows(manifest, rows))
    if WHOLE in chosen and len(chosen) > 1:  # labels.csv beside test.csv
        chosen["train"] = chosen.get("train", []) + chosen.pop(WHOLE)
    if len(chosen) == 1 and not parts and "train" not in chosen:
        chosen = {WHOLE: chosen.popitem()[1]}
    return {part: partial(_read_tables, part, rows) for part, rows in chosen.items()}


def _rows_by_part(manifest: Manifest, parts: dict[str, list[Path]]) -> dict[str, list[int]]:
    """By its split column, or else its name, or else the folders in which its images lie."""
    by_column = manifest.rows_by_part
    if WHOLE not in by_column:
        return by_column
    if manifest.named_part:
        return {manifest.named_part: by_column[WHOLE]}
    if not parts or manifest.paths is None:
        return by_column
    found: dict[str, list[int]] = {}
    for row, path in enumerate(manifest.paths):
        inside = (part for part in parts if any(map(path.is_relative_to, parts[part])))
        found.setdefault(next(inside, "train"), []).append(row)
    return found


def _read_tables(part: str, chosen: list[Rows]) -> Dataset:
    paths = [Path(one.manifest.table.name) for one in chosen]
    are_shards = len({re.sub(r"\d+|-[0-9a-f]{16}", "", path.name) for path in paths}) == 1
    if len(chosen) > 1 and not (are_shards and paths[0].suffix == ".parquet"):
        plain = [row for row, path in enumerate(paths) if path.stem.casefold() == part]
        if len(plain) != 1:
            _refuse_tie(part, paths)
        chosen, paths = [chosen[plain[0]]], [paths[plain[0]]]
    say(f"The labels are those of {listing(list(map(str, paths)), 2)}.")
    return read_rows(chosen)


def _refuse_tie(part: str, paths: Sequence[Path]) -> NoReturn:
    what = f"the {part} split" if part else "the labels"
    raise DemurError(f"Both {paths[0]} and {paths[1]} could be {what}. Give one, or rename one.")
