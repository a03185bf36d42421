"""The layouts in which a folder's name is its images' class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import listing
from demur.datasets import names
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.labels import meaning
from demur.datasets.layouts.place import Place, Readers, divided, only
from demur.datasets.readers import folders
from demur.images.image_files import looks_like_image


def class_splits(place: Place) -> Readers | None:
    """CLASS/SPLIT/image."""
    insides = [place.at(path) for path in place.inner]
    if not any(len(one.split_folders) > (place.chosen is None) for one in insides):
        return _beside_lone_splits(place, insides)
    _refuse_unsplit(place, [path for one in insides for path in one.named_as_splits])
    place.report_the_rest(place.inner, "in no class folder")
    for one in insides:
        one.report_the_rest(one.named_as_splits, "in no split of their class")

    def read(split: str) -> Dataset:
        having = [one for one in insides if split in one.split_folders]
        places = [(one.folder.name, only(one.split_folders[split], split)) for one in having]
        if not place.chosen:
            _refuse_batches(place, dict(places), "class-splits")
        return folders.read_class_folders(place.folder, places, place.options.group_by_folder)

    return {split: partial(read, split) for one in insides for split in one.split_folders}


def _beside_lone_splits(place: Place, insides: Sequence[Place]) -> Readers | None:
    """Beside a lone val/ or test/, a class's other images train."""
    held_out = {
        path: names.split_of(path.name)
        for one in insides
        for path in one.inner
        if _is_surely_a_split(place, path)
    }
    if not held_out:
        return None
    _refuse_unsplit(place, held_out)
    depth = len(place.folder.parts) + 2

    def split_of(file: Path) -> str | None:
        return held_out.get(Path(*file.parts[:depth]))

    return divided(classes(place), split_of, "A folder in each class")


def _is_surely_a_split(place: Place, folder: Path) -> bool:
    """Even without another beside it."""
    if place.split or place.is_class(folder) or folder.name.casefold() in names.EVERYDAY_WORDS:
        return False
    word = names.split_word(folder.name)
    return word is not None and word.is_plain


def _refuse_unsplit(place: Place, split_folders: Iterable[Path]) -> None:
    having = {path.parent for path in split_folders}
    if unsplit := [path.name for path in place.inner if path not in having]:
        raise DemurError(
            f"Some classes in {place.folder} have split folders, but not {listing(unsplit, 4)}. "
            "Split them all, or give --layout classes to take every image."
        )


def batches(place: Place) -> Readers | None:
    """BATCH/CLASS/image. Only the user or a model's classes can tell it from CLASS/GROUP/image."""
    if not place.chosen and (not place.classes or any(map(place.is_class, place.inner))):
        return None
    insides = [place.at(path) for path in place.inner]
    places = [(path.name, path) for one in insides for path in one.inner]
    may_be_days = len(place.classes) == 1 or place.options.group_by_folder
    if place.chosen and may_be_days and insides and not places:
        return {WHOLE: partial(_read_days, place)}
    if not any(place.chosen or place.is_class(path) for _, path in places):
        return None
    place.report_the_rest(place.inner, "in no class folder")
    for one in insides:
        one.report_the_rest(one.inner, "in no class folder")
    read = partial(folders.read_class_folders, place.folder, places, place.options.group_by_folder)
    return {WHOLE: read}


def _read_days(place: Place) -> Dataset:
    """BATCH/image has groups and no labels, as suits good images."""
    days = [(path.name, path) for path in place.inner]
    found = folders.read_class_folders(place.folder, days, False)
    groups = np.array(found.classes, object)[found.required_labels()]
    return replace(found, labels=None, classes=(), groups=groups)


def classes(place: Place) -> Readers:
    """CLASS/image; or, without subfolders, images that have no labels."""
    return {WHOLE: partial(read_classes, place, place.inner)}


def read_classes(place: Place, paths: Sequence[Path], beside: Sequence[Path] = ()) -> Dataset:
    """`beside` are subfolders that another reader takes."""
    if not paths:
        return folders.read_unlabelled(place.folder, place.folder.name)
    if place.chosen is None:
        _refuse_other_shapes(place, paths)
        paths = _without_nested_copy(place, paths)
        _refuse_batches(place, {path.name: path for path in paths}, "classes")
    place.report_the_rest([*paths, *beside], "in no class folder, or a copy of the set")
    if empty := {*place.subfolders} - {*place.inner, *place.unlabelled}:
        warn(f"No images in the folders {listing(sorted(one.name for one in empty))}.")
    places = [(path.name, path) for path in paths]
    return folders.read_class_folders(place.folder, places, place.options.group_by_folder)


def _refuse_other_shapes(place: Place, paths: Sequence[Path]) -> None:
    if any(map(place.is_class, paths)):
        return
    if len(place.classes) == 1 < len(paths) and place.options.group_by_folder:
        raise DemurError(
            f"{listing([path.name for path in paths], 4)} in {place.folder} could be kinds of "
            f"faults. If they are days or batches of good images, give {place.option('batches')}."
        )
    shown = [path.name for path in place.subfolders if folders.listed(path)]
    if any(map(names.holds_masks, shown)) and any(map(names.holds_images, shown)):
        raise DemurError(
            f"{place.folder} holds {listing(shown)}: a set for segmentation or detection. "
            "Give a folder for each class, a table of labels, or boxes as COCO, Pascal VOC or YOLO "
            f"keeps them; or {place.option('classes')}."
        )
    loose = filter(looks_like_image, folders.files_in(place.folder))
    if len(paths) == 1 and (image := next(loose, None)):
        raise DemurError(
            f"{place.folder} has images such as {image.name}, and more in one folder, "
            f"{paths[0].name}/. Put those that you mean into one folder, or each class into its "
            f"own; {place.option('classes')} takes {paths[0].name}/ alone."
        )


def _without_nested_copy(place: Place, paths: Sequence[Path]) -> list[Path]:
    """Downloads often hold the whole set once more, in a folder beside the classes."""
    siblings, kept = {meaning(path.name) for path in paths}, []
    for path in paths:
        inner = {meaning(one.name) for one in folders.subfolders(path) if not one.is_symlink()}
        repeated = inner & siblings - {meaning(path.name)}
        is_a_set = len(repeated) > 1 or (repeated and repeated == inner)
        # Numbered subfolders of numbered classes are tracks or patients.
        if not is_a_set or path.name.isdecimal() or place.is_class(path):
            kept.append(path)
        elif not all(
            _is_twin(one, place.folder / one.relative_to(path)) for one in folders.image_files(path)
        ):
            raise DemurError(
                f"{path} holds class folders like those beside it, with other images. Move them "
                f"into the classes, or away; if it is a class, give {place.option('classes')}."
            )
    return kept


def _is_twin(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and one.stat().st_size == other.stat().st_size


def _refuse_batches(place: Place, by_class: Mapping[str, Path], layout: str) -> None:
    """2023/cat and 2024/cat have the same shape as cat/2023 and dog/2023."""
    if place.options.group_by_folder or any(place.is_class(Path(name)) for name in by_class):
        return
    inner = {
        name: {meaning(one.name) for one in folders.subfolders(path) if not _says_no_class(one)}
        for name, path in by_class.items()
    }
    counts = Counter(one for found in inner.values() for one in found)
    alike = {
        name: shared
        for name, found in inner.items()
        if (shared := {one for one in found if counts[one] > 1})
    }
    # One shared name is chance, as `misc` is, unless a folder holds nothing else.
    is_telling = any(len(shared) > 1 or shared == inner[name] for name, shared in alike.items())
    if is_telling and any(len(inner[name]) > 1 for name in alike):
        raise DemurError(
            f"{listing(list(alike), 4)} in {place.folder} have subfolders of the same names, "
            f"{listing(sorted(set().union(*alike.values())), 4)}. If the subfolders are the "
            f"classes, give {place.option('batches')}, or one of these folders as the data. If "
            f"not, give {place.option(layout)}."
        )


def _says_no_class(folder: Path) -> bool:
    name = folder.name
    return folder.is_symlink() or names.is_container(name) or "mask" in name.casefold()
