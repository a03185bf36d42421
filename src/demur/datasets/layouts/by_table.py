"""The layout in which a table in the folder labels its images."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import EncodingError, counted, listing
from demur.datasets import names
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.labels import meaning
from demur.datasets.layouts.place import Place, Readers, divided, only
from demur.datasets.masks import masks_among
from demur.datasets.readers import folders
from demur.datasets.readers.manifest import Manifest
from demur.datasets.readers.rows import Rows, read_labelled
from demur.datasets.readers.tables import NoImageColumnError, Table, read_table
from demur.images.image_files import SUFFIXES
from demur.images.sources import path_of

_NOT_LABELS = re.compile("submission|prediction", re.IGNORECASE)
_SOUNDS_LIKE_LABELS = re.compile("label|metadata|annot|truth", re.IGNORECASE)
_CONVENTIONAL = ("metadata", "_classes")  # Hugging Face's and Roboflow's


def readers(place: Place) -> Readers | None:
    with _offering_the_folders(place):
        telling = [one for one in _tables_of_images(place) if _tells_of(place, one)]
        manifests = [one for one in telling if any(one.labels)] or telling
        if any(one.named_split == "train" for one in manifests):
            manifests = [one for one in manifests if one.named_split]
        by_split = _rows_by_split(place, manifests)
    is_chosen = place.chosen or place.options.label_column
    if not manifests or (not is_chosen and _folders_say_it_all(place, manifests, len(by_split))):
        return None
    if all(one.paths for one in manifests):
        apart = [
            one
            for split in place.split_folders.keys() - by_split
            for one in place.split_folders[split]
        ]
        beside = [
            one for one in place.subfolders if one not in apart and not names.holds_masks(one.name)
        ]
        unlisted = _unlisted(manifests, beside, folders.files_in(place.folder))
        folders.report_left_out(unlisted, "to which no table gives a label")
    others = [one for one in telling if one not in manifests]
    return {split: partial(_read, rows, split, others) for split, rows in by_split.items()}


def with_held_out(place: Place, found: Readers) -> Readers:
    """What a table lists for val or test is not trained on, whatever gives the labels."""
    if place.split or place.chosen not in (None, "table"):
        return found
    apart = [one for split in ("val", "test") for one in place.split_folders.get(split, ())]
    held: dict[Path, str] = {}
    tables = []
    with _offering_the_folders(place):
        for one in _tables_of_images(place):
            by_split = {k or one.named_split: rows for k, rows in one.rows_by_split.items()}
            if "train" in by_split and any(one.labels):
                return found  # it is the training set itself
            splits = [split for split in ("val", "test") if split in by_split]
            if splits and _is_of_these_images(place, one) and (paths := one.paths):
                held |= {paths[row]: split for split in splits for row in by_split[split]}
                tables.append(Path(one.table.name).name)
    others = (path for path in held if not any(map(path.is_relative_to, apart)))
    return divided(found, held.get, listing(tables)) if any(map(os.path.lexists, others)) else found


def _is_of_these_images(place: Place, manifest: Manifest) -> bool:
    """Bare ids may be those of a test/ that is missing, or of no images at all."""
    first = PureWindowsPath(manifest.first_text(manifest.path_column))
    is_file_name = first.suffix.lower() in SUFFIXES and "train" not in place.split_folders
    is_told = manifest.split_column is not None or any(manifest.labels) or len(first.parts) > 1
    return (is_file_name or is_told) and not manifest.has_parts


@contextmanager
def _offering_the_folders(place: Place) -> Iterator[None]:
    try:
        yield
    except DemurError as error:
        if place.chosen or not place.inner:
            raise
        raise DemurError(f"{error} To go by the folders, give {_by_folders(place)}.") from error


def is_in(place: Place) -> bool:
    try:
        return any(_tells_of(place, one) for one in _tables_of_images(place))
    except DemurError:  # reading it will say what is wrong
        return True


def of_boxes(place: Place, paths: Iterable[Path]) -> list[Table]:
    """Those that label boxes. Any other table is of no concern where labels are not needed."""
    found = []
    for path in paths:
        with suppress(DemurError):
            one = Manifest(read_table(path, place.options), place.options)
            is_answers = _NOT_LABELS.search(path.name) or one.is_predictions
            if one.boxes and one.has_named_labels and not is_answers:
                found.append(one.table)
    return found


def _tables_of_images(place: Place) -> list[Manifest]:
    if place.folder not in place.manifests:
        found = [one for path in place.tables if (one := _read_if_of_images(place, path))]
        place.manifests[place.folder] = [_sharing_roles(one, found) for one in found]
    return place.manifests[place.folder]


def _sharing_roles(own: Manifest, every: list[Manifest]) -> Manifest:
    """One table may have the labels and another the groups. Only train and val need groups."""
    grouping = [one for one in every if one.has_groups]
    if own in grouping:
        alike = (one for one in every if one.named_split in (None, "train", own.named_split))
        has_labels = (one.has_named_labels for one in alike if _may_group(own, one))
        is_apart = any(has_labels) and not own.has_named_labels
        return Manifest(own.table, replace(own.options, label_column="")) if is_apart else own
    if any(own.named_split not in ("train", "val") or _may_group(one, own) for one in grouping):
        return Manifest(own.table, replace(own.options, group_column=""))
    return own


def _may_group(giver: Manifest, taker: Manifest) -> bool:
    is_alike = giver.named_split in (None, taker.named_split or "train")
    return is_alike and giver.has_groups and not taker.has_groups


def _read_if_of_images(place: Place, path: Path) -> Manifest | None:
    if _NOT_LABELS.search(path.name):
        return None
    try:
        try:
            return Manifest(read_table(path, place.options), place.options)
        except EncodingError:  # which matters only if its header names a column of images
            Manifest(read_table(path, replace(place.options, encoding="latin-1")), place.options)
            raise
    except NoImageColumnError as error:
        if place.chosen or _SOUNDS_LIKE_LABELS.search(path.name):
            warn(f"Not used: {error}")
        return None


def _tells_of(place: Place, found: Manifest) -> bool:
    """Whether a table gives any image here a label, a split or a group."""
    labels = [meaning(label) for labels in found.labels for label in labels]
    if not (labels or _splits_or_groups(found) or found.paths is None):
        return False
    if len(labels) == len(found.rows) and sorted(labels) == sorted(
        meaning(one.name) for one in place.inner
    ):
        return False  # a list of the classes
    return found.paths is None or any(map(os.path.lexists, found.paths))


def _splits_or_groups(manifest: Manifest) -> bool:
    return manifest.group_column is not None or WHOLE not in manifest.rows_by_split


def _rows_by_split(place: Place, manifests: list[Manifest]) -> dict[str, Rows]:
    """By a table's split column, or else its name, or else the folders in which its images lie."""
    split_of = {path: split for split, paths in place.split_folders.items() for path in paths}
    found: dict[str, list[tuple[Manifest, list[int]]]] = {}
    for one in manifests:
        by_split = one.rows_by_split
        if WHOLE in by_split and one.named_split:
            by_split = {one.named_split: by_split[WHOLE]}
        elif WHOLE in by_split and split_of and one.paths:
            by_split = {}
            for row, path in enumerate(one.paths):
                inside = (
                    split for folder, split in split_of.items() if path.is_relative_to(folder)
                )
                by_split.setdefault(next(inside, "train"), []).append(row)
        for split, rows in by_split.items():
            found.setdefault(split, []).append((one, rows))
    if WHOLE in found and len(found) > 1:  # labels.csv beside test.csv
        found["train"] = found.get("train", []) + found.pop(WHOLE)
    if len(found) == 1 and not split_of and "train" not in found:
        return {WHOLE: found.popitem()[1]}
    return dict(found)


def _read(chosen: Rows, split: str, others: list[Manifest]) -> Dataset:
    paths = [Path(one.table.name) for one, _ in chosen]
    stems = {re.sub(r"\d+|-[0-9a-f]{16}", "", path.name) for path in paths}
    if len(stems) > 1 or paths[0].suffix != ".parquet":  # or else they are shards
        plain = [path for path in paths if path.stem.casefold() == split]
        chosen = [chosen[paths.index(only(plain or paths, split))]]
    dataset = read_labelled(chosen, split)
    return _with_groups(dataset, [one for one in others if _may_group(one, chosen[0][0])])


def _with_groups(dataset: Dataset, manifests: list[Manifest]) -> Dataset:
    """From a table beside that of the labels, as ISIC has its lesions."""
    group_of: dict[Path | None, str] = {}
    for one in manifests:
        if one.paths:
            group_of |= zip(one.paths, one.groups(one.rows), strict=True)
    if not group_of:
        return dataset
    found = np.array(
        [group_of.get(path_of(dataset.items[row]), "") for row in dataset.rows], object
    )
    own = "" if dataset.groups is None else dataset.groups  # the boxes of one photo
    return replace(dataset, groups=np.where(found == "", own, found)) if found.any() else dataset


def _folders_say_it_all(place: Place, manifests: list[Manifest], split_count: int) -> bool:
    """Whether the listed images lie in class folders, to which the tables add nothing.

    Stops where both could give the labels, and would give different ones.
    """
    rows = {
        (path.parent, meaning(labels[0]) if labels else None)
        for one in manifests
        for path, labels in zip(one.paths or (), one.labels, strict=False)
    }
    labels = {label for _, label in rows if label}
    homes = {folder: _class_folder(place, folder, labels) for folder in dict(rows)}
    class_folders = set(filter(None, homes.values()))
    are_named = any(meaning(folder.name) in labels for folder in class_folders)
    if not are_named and len({folder.name for folder in class_folders}) < 2:
        return False

    pairs = {(meaning(home.name), label) for at, label in rows if label and (home := homes[at])}
    is_renaming = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    agrees = all(name == label for name, label in pairs) if are_named else is_renaming
    if typed := [one for one in manifests if one.is_typed]:
        agrees = agrees and are_named and all(all(one.labels) for one in typed)
    is_export = bool(place.split_folders) or any(
        one.named_split or Path(one.table.name).stem in _CONVENTIONAL for one in manifests
    )
    is_note = not (are_named or is_export or any(one.has_named_labels for one in manifests))
    adds_splits = split_count > 1 and not place.split_folders
    adds = None in homes.values() or adds_splits or any(map(_splits_or_groups, manifests))
    if (agrees or is_note) and not adds:
        return True

    siblings = [
        path
        for parent in {folder.parent for folder in class_folders}
        for path in place.at(parent).inner
        if path in class_folders or not (names.split_of(path.name) or names.holds_masks(path.name))
    ]
    unlisted = _unlisted(manifests, siblings)
    if labels and agrees and not unlisted:
        return False
    if labels and is_export and not (are_named or agrees) and class_folders.issuperset(siblings):
        return False  # the folders are days or patients
    fault = "gives other labels" if labels else "has no labels"
    if unlisted:
        fault = f"does not list {counted(len(unlisted), 'image')} in them, such as {unlisted[0]}"
    raise DemurError(
        f"{place.folder} has class folders ({listing(sorted({one.name for one in siblings}), 4)}), "
        f"but the table {Path(manifests[0].table.name).name} {fault}. Give "
        f"{place.option('table')} or {_by_folders(place)}."
    )


def _class_folder(place: Place, folder: Path, labels: set[str]) -> Path | None:
    """On the way to `folder`, the first that a label names; or else itself, if it could be one."""
    way = [one for one in (*reversed(folder.parents), folder) if place.folder in one.parents]
    if not way or not folder.is_dir():
        return None
    for one in way:
        if meaning(one.name) in labels and (one == folder or one not in place.named_as_splits):
            return one
    return None if names.split_of(folder.name) or names.is_container(folder.name) else folder


def _unlisted(
    manifests: list[Manifest], below: list[Path], also: Iterable[Path] = ()
) -> list[Path]:
    images = [image for folder in below for image in folders.image_files(folder)]
    listed = {path for one in manifests for path in one.paths or ()}
    return sorted({*images, *also} - listed - masks_among(images))


def _by_folders(place: Place) -> str:
    return place.option("splits/classes" if place.split_folders else "classes")
