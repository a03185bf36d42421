"""Folders of class folders."""

import filecmp
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import canonical, listing, natural_key
from demur.datasets import part_names
from demur.datasets.dataset import Dataset
from demur.datasets.masks import are_images_and_their_marks, masks_among
from demur.images.image_files import looks_like_image

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_UNLABELLED_WORDS = {"pred", "predict", "prediction", "inference", "unlabeled", "unlabelled"}


def entries(folder: Path) -> list[Path]:
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise DemurError(f"Cannot list {folder}: {error.strerror}.") from error
    names = [name for name in names if not is_clutter(name)]
    return [folder / name for name in sorted(names, key=lambda name: (natural_key(name), name))]


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    """Without links that lead back to it, or above it."""
    try:
        with os.scandir(folder) as found:
            names = [one.name for one in found if not one.is_file() and not is_clutter(one.name)]
    except OSError as error:
        raise DemurError(f"Cannot list {folder}: {error.strerror}.") from error
    paths = (folder / name for name in sorted(names, key=lambda name: (natural_key(name), name)))
    return [path for path in paths if path.is_dir() and not _leads_back(path)]


def files_below(
    folder: Path, seen: set[Path] | None = None, deepest: float = float("inf")
) -> Iterator[Path]:
    """Links are followed, but no folder is entered twice. `seen` gains those that are."""
    seen = set() if seen is None else seen
    seen.add(folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry
        elif deepest > 0 and entry.resolve() not in seen and not _leads_back(entry):
            yield from files_below(entry, seen, deepest - 1)


def image_files(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    return filter(looks_like_image, files_below(folder, seen))


def part_folders(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Those that are named as the parts of one set, whatever they hold."""
    by_name = {path.name: path for path in folders}
    named = part_names.grouped(list(by_name))
    return {part: [by_name[name] for name in names] for part, names in named.items()}


def is_unlabelled_part(folder: Path) -> bool:
    return bool(_UNLABELLED_WORDS.intersection(part_names.words_of(folder.name)))


def parts_of(folder: Path) -> dict[str, Path]:
    """`train`, `val` and `test`, if the folder holds class folders that way; else nothing."""
    folders = subfolders(folder)
    parts = {part: paths[0] for part, paths in part_folders(folders).items()}
    # A class may be called "train": a part has class folders, and other parts or nothing beside it.
    has_classes = "train" in parts and subfolders(parts["train"])
    return parts if has_classes and (len(parts) > 1 or len(folders) == 1) else {}


def read_classes(
    folder: Path,
    name: str,
    group_by_folder: bool = False,
    places: Mapping[Path, Path] | None = None,
) -> Dataset:
    """`places` maps each class folder to the folder in it that is to be read."""
    places = places or {path: path for path in _without_nested_copy(subfolders(folder))}
    # A link from one class into another must not relabel that class's images.
    barred = {path.resolve() for path in (folder, *places)}
    found: dict[Path, list[Path]] = {}
    for class_folder, place in places.items():
        found[class_folder] = list(image_files(place, _Seen(barred)))
    if not any(found.values()):
        return read_unlabelled(folder, name)
    _refuse_marked_images(folder, [path.name for path in found if found[path] or entries(path)])
    if empty := [path.name for path, files in found.items() if not files]:
        warn(f"Left out empty class folders in {folder}: {listing(empty)}.")
    loose = [path.name for path in entries(folder) if path.is_file() and looks_like_image(path)]
    if loose:
        warn(f"Left out images that are in no class folder of {folder}: {listing(loose)}.")
    found = {path: files for path, files in _without_masks(found).items() if files}
    groups = {path: [_group(file, places[path]) for file in found[path]] for path in found}
    _check_that_they_are_classes(folder, found, {} if group_by_folder else groups)
    return Dataset.of(
        name,
        [file for files in found.values() for file in files],
        [canonical(path.name) for path, files in found.items() for _ in files],
        groups=[name for names in groups.values() for name in names] if group_by_folder else None,
        origin=str(folder.absolute()),
    )


def read_unlabelled(folder: Path, name: str) -> Dataset:
    paths = list(image_files(folder))
    if not paths:
        raise DemurError(f"There are no images in {folder}.")
    return Dataset.of(name, paths, origin=str(folder.absolute()))


class _Seen(set[Path]):
    """One class's own set, over the barred folders that all share and none copies."""

    def __init__(self, barred: set[Path]) -> None:
        super().__init__()
        self.barred = barred

    def __contains__(self, path: object) -> bool:
        return path in self.barred or super().__contains__(path)


def _leads_back(entry: Path) -> bool:
    return entry.is_symlink() and entry.parent.resolve().is_relative_to(entry.resolve())


def _group(file: Path, class_folder: Path) -> str:
    inner = file.parts[len(class_folder.parts) :]
    return canonical(inner[0]) if len(inner) > 1 else ""


def _without_masks(found: Mapping[Path, list[Path]]) -> dict[Path, list[Path]]:
    masks = {mask for files in found.values() for mask in masks_among(files)}
    if masks:
        warn(f"Left out the masks of other images: {listing(sorted(map(str, masks)), 3)}.")
    return {path: [file for file in files if file not in masks] for path, files in found.items()}


def _without_nested_copy(class_folders: list[Path]) -> list[Path]:
    """Downloads often hold the whole set once more, in a folder beside the classes."""
    names, kept = {path.name for path in class_folders}, []
    for path in class_folders:
        inner = {one.name for one in subfolders(path) if not one.is_symlink()} - {path.name}
        if len(inner) > 1 and len(inner) == len(names) - 1 and inner <= names:
            warn(f"Left out {path}: its subfolders are the other classes, so it is a copy.")
        else:
            kept.append(path)
    return kept


def _refuse_marked_images(folder: Path, names: list[str]) -> None:
    if are_images_and_their_marks(names):
        raise DemurError(
            f"{folder} holds {listing(names)}, which are not class folders: it looks like a set "
            "for segmentation or detection. Give a folder for each class, or a CSV of labels."
        )


def _check_that_they_are_classes(
    folder: Path, files: Mapping[Path, list[Path]], groups: Mapping[Path, list[str]]
) -> None:
    inner = {path.name: frozenset(found) - {""} for path, found in groups.items()}
    shared = Counter(name for found in inner.values() for name in found)
    alike = [
        name
        for name, found in inner.items()
        if len(found) > 1 and 2 * sum(shared[one] > 1 for one in found) > len(found)
    ]
    parts = [path.name for paths in part_folders(list(files)).values() for path in paths]
    if len(alike) > 1:
        warn(
            f"{listing(alike)} in {folder} count as classes, but have the same subfolders "
            f"({listing(sorted(inner[alike[0]]), 4)}). If they are splits or copies of the set, "
            "give the one that holds the class folders."
        )
    elif len(parts) > 1 or any(len(inner.get(name, ())) > 1 for name in parts):
        warn(
            f"{listing(parts)} in {folder} count as classes. If they are splits, give the folder "
            "that holds the class folders."
        )
    elif copies := _copies(files):
        warn(f"{listing(copies)} in {folder} count as classes, but look like copies of each other.")


def _copies(files: Mapping[Path, list[Path]]) -> list[str]:
    """Two classes with as many files, of which the first and last are the same."""
    first: dict[object, Path] = {}
    for path, found in files.items():
        ends = found[0], found[-1]
        with suppress(OSError):
            twin = first.setdefault((len(found), *((f.name, f.stat().st_size) for f in ends)), path)
            pairs = zip(ends, (files[twin][0], files[twin][-1]), strict=True)
            if twin != path and all(filecmp.cmp(*pair, shallow=False) for pair in pairs):
                return [twin.name, path.name]
    return []
