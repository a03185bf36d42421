"""Listing folders, and reading those that are classes."""

import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from pathlib import Path

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import canonical, counted, listing, natural_key
from demur.datasets.dataset import Dataset
from demur.datasets.masks import masks_among
from demur.images.image_files import looks_like_image

MAX_DEPTH = 128
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def listed(folder: Path) -> list[os.DirEntry[str]]:
    """In no order, which spares sorting thousands of files to find a few folders."""
    if len(folder.parts) > MAX_DEPTH:
        top = Path(*folder.parts[:8])
        raise DemurError(f"The folders below {top} are nested more than {MAX_DEPTH} deep.")
    try:
        with os.scandir(folder) as found:
            return [entry for entry in found if not is_clutter(entry.name)]
    except OSError as error:
        raise DemurError(f"Cannot list {folder}: {error.strerror}.") from error


def subfolders(folder: Path) -> list[Path]:
    """Without links that lead back to it, or above it."""
    paths = _in_order(folder, (entry for entry in listed(folder) if not entry.is_file()))
    return [path for path in paths if path.is_dir() and not _leads_back(path)]


def files_in(folder: Path) -> Iterator[Path]:
    return _in_order(folder, (entry for entry in listed(folder) if entry.is_file()))


def files_below(
    folder: Path, seen: MutableMapping[Path, None] | None = None, deepest: int = MAX_DEPTH
) -> Iterator[Path]:
    """Links are followed, but no folder is entered twice. `seen` gains those that are."""
    seen = {} if seen is None else seen
    seen[folder.resolve()] = None
    for path in _in_order(folder, listed(folder)):
        if not path.is_dir():
            yield path
        elif deepest > 0 and path.resolve() not in seen and not _leads_back(path):
            yield from files_below(path, seen, deepest - 1)


def image_files(folder: Path) -> Iterator[Path]:
    return filter(looks_like_image, files_below(folder))


def read_unlabelled(folder: Path, name: str) -> Dataset:
    paths = list(image_files(folder))
    if not paths:
        raise DemurError(f"There are no images in {folder}.")
    return Dataset.of(name, paths, origin=str(folder.absolute()))


def read_class_folders(folder: Path, places: Sequence[tuple[str, Path]], grouped: bool) -> Dataset:
    """`places` pairs a class with a folder of its images. If `grouped`, subfolders are groups."""
    # A link from one class into another must not relabel that class's images.
    barred = dict.fromkeys(path.resolve() for path in (folder, *(path for _, path in places)))
    paths, labels, groups, masks = [], [], [], []
    for name, place in places:
        files = list(filter(looks_like_image, files_below(place, ChainMap({}, barred))))
        its_masks = masks_among(files)
        masks += sorted(its_masks)
        for file in (file for file in files if file not in its_masks):
            paths.append(file)
            labels.append(canonical(name))
            inner = file.parts[len(place.parts) : -1]
            groups.append(canonical(inner[0]) if inner else "")
    if not paths:
        return read_unlabelled(folder, folder.name)
    shown = listing(list(dict.fromkeys(labels)), 4)
    say(f"{folder}: {counted(len(paths), 'image')}, labelled by the folders {shown}.")
    report_left_out(masks, "as the masks of others")
    return Dataset.of(
        folder.name, paths, labels, None, groups if grouped else None, str(folder.absolute())
    )


def report_left_out(paths: Sequence[Path], why: str) -> None:
    """Count the images in these files and folders."""
    counts = {
        path: sum(1 for _ in image_files(path)) if path.is_dir() else looks_like_image(path)
        for path in paths
    }
    if total := sum(counts.values()):
        shown = listing([str(path) for path in paths if counts[path]], 3)
        warn(f"Left out {counted(total, 'image')} {why}: {shown}.")


def _in_order(folder: Path, entries: Iterable[os.DirEntry[str]]) -> Iterator[Path]:
    names = sorted((entry.name for entry in entries), key=lambda name: (natural_key(name), name))
    return (folder / name for name in names)


def _leads_back(entry: Path) -> bool:
    return entry.is_symlink() and entry.parent.resolve().is_relative_to(entry.resolve())
