"""Folders of class folders."""

from collections.abc import Iterator
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import canonical, listing, natural_key
from demur.data.dataset import Dataset
from demur.data.image_files import looks_like_image

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def entries(folder: Path) -> list[Path]:
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise DemurError(f"Cannot list {folder}: {error.strerror}.") from error
    names = [name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER]
    return [folder / name for name in sorted(names, key=lambda name: (natural_key(name), name))]


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def image_files(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Every image below a folder. Links are followed, but no folder is entered twice."""
    seen = set() if seen is None else seen
    seen.add(folder.resolve())
    for entry in entries(folder):
        if not entry.is_dir():
            if looks_like_image(entry):
                yield entry
        elif not _was_entered(entry, folder, seen):
            yield from image_files(entry, seen)


def parts_of(folder: Path) -> dict[str, Path]:
    """`train`, `val` and `test`, if the folder is laid out that way; else nothing."""
    folders = subfolders(folder)
    parts = {_PARTS[path.name.lower()]: path for path in folders if path.name.lower() in _PARTS}
    # A class may be called "train": a part has class folders, and other parts or nothing beside it.
    has_classes = "train" in parts and subfolders(parts["train"])
    return parts if has_classes and (len(parts) > 1 or len(folders) == 1) else {}


def read_classes(folder: Path, name: str, group_by_folder: bool = False) -> Dataset:
    class_folders = [path for path in subfolders(folder) if not _was_entered(path, folder, set())]
    if not class_folders:
        return read_unlabelled(folder, name)
    paths, labels, groups, empty = [], [], [], []
    for class_folder in class_folders:
        # A link from one class into another must not relabel that class's images.
        others = {path.resolve() for path in class_folders if path != class_folder}
        found = list(image_files(class_folder, others | {folder.resolve()}))
        if not found:
            empty.append(class_folder.name)
        paths += found
        labels += [canonical(class_folder.name)] * len(found)
        for path in found:
            inner = path.relative_to(class_folder).parts
            groups.append(canonical(inner[0]) if len(inner) > 1 else "")
    if not paths:
        return read_unlabelled(folder, name)
    if empty:
        warn(f"Left out empty class folders in {folder}: {listing(empty)}.")
    loose = [path.name for path in entries(folder) if path.is_file() and looks_like_image(path)]
    if loose:
        warn(f"Left out images that are in no class folder of {folder}: {listing(loose)}.")
    origin = str(folder.absolute())
    return Dataset.of(
        name, paths, labels, groups=groups if group_by_folder else None, origin=origin
    )


def read_unlabelled(folder: Path, name: str) -> Dataset:
    paths = list(image_files(folder))
    if not paths:
        raise DemurError(f"There are no images in {folder}.")
    return Dataset.of(name, paths, origin=str(folder.absolute()))


def _was_entered(entry: Path, parent: Path, seen: set[Path]) -> bool:
    target = entry.resolve()
    return target in seen or parent.resolve().is_relative_to(target)
