"""The ways in which a folder is laid out. They are tried in order, and the first match wins.

Each takes a `Place`, and gives its readers or None. One that sees two readings raises.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from demur.base.errors import DemurError
from demur.base.text import listing
from demur.datasets import names
from demur.datasets.dataset import WHOLE, Dataset
from demur.datasets.layouts import by_boxes, by_folder, by_table
from demur.datasets.layouts.place import Place, Readers, only


def readers_of(place: Place) -> Readers:
    for name, layout in _LAYOUTS:
        if (place.chosen is None or name in (place.chosen, None)) and (found := layout(place)):
            return by_table.with_held_out(place, found)
    raise DemurError(f"{place.folder} is not laid out as {place.option(place.chosen or '')} says.")


def _table(place: Place) -> Readers | None:
    """A table beside the images. It may label only some splits, as Kaggle's `train.csv` does."""
    found = by_table.readers(place)
    return found if not found or WHOLE in found else _split_readers(place) | found


def _splits(place: Place) -> Readers | None:
    """SPLIT/..., with any other layout inside."""
    named, others = place.named_as_splits, place.others
    if not named or not (place.chosen or _are_splits(place)):
        return None
    if others and "train" not in place.split_folders and (place.chosen or _repeat_others(place)):
        training = partial(by_folder.read_classes, place, others, named)
        return {"train": training} | _split_readers(place)
    masks = [path for path in others if names.holds_masks(path.name)]
    place.report_the_rest(named + masks, "beside the splits")
    return _split_readers(place)


def _are_splits(place: Place) -> bool:
    """Whether the folders that are named as splits are not classes."""
    splits, named = place.split_folders, place.named_as_splits
    others = [path for path in place.others if not names.holds_masks(path.name)]
    is_flat = not any(place.at(path).inner or by_table.is_in(place.at(path)) for path in named)
    if is_flat and all(map(place.is_class, named)):
        return False
    if not others:
        return len(place.inner) > 1 or "train" in splits  # a lone test/ is looked through
    if (len(splits) > 1 and not is_flat) or ("train" not in splits and _repeat_others(place)):
        return True
    is_everyday = len(named) == 1 and is_flat and named[0].name.casefold() in names.EVERYDAY_WORDS
    if is_everyday or all(map(place.is_class, named)):
        return False
    raise DemurError(
        f"In {place.folder}, {listing([path.name for path in named])} could be a split or a class "
        f"beside {listing([path.name for path in others], 4)}. Give --layout splits, or "
        "--layout classes."
    )


def _repeat_others(place: Place) -> bool:
    """As test/ does in cat/, dog/, test/cat/, test/dog/."""
    others = {path.name for path in place.others}
    return any(one.name in others for path in place.named_as_splits for one in place.at(path).inner)


def _split_readers(place: Place) -> Readers:
    def read(split: str) -> Dataset:
        folder = only(place.split_folders[split], split)
        found = readers_of(replace(place, folder=folder, split=split))
        if not (reader := found.get(split) or found.get(WHOLE)):
            raise DemurError(f"{folder} has a table for {listing(list(found))}, but not {split}.")
        return reader()

    return {split: partial(read, split) for split in place.split_folders}


def _wrapper(place: Place) -> Readers | None:
    """One folder around the data, as downloads have."""
    if len(place.inner) != 1 or place.is_class(place.inner[0]):
        return None
    inside = place.at(place.inner[0])
    if not (inside.inner or by_table.is_in(inside)):
        return None
    if _has_only_new_classes(inside):
        if place.chosen in ("classes", "batches"):
            return None
        raise DemurError(
            f"The model has no class '{inside.folder.name}', nor "
            f"{listing([path.name for path in inside.inner], 4)} inside it. If that folder is a "
            f"new class, give {place.option('classes')}; if its subfolders are, give "
            f"{place.option('batches')}."
        )
    place.report_the_rest(place.inner, f"beside {inside.folder.name}/")
    return readers_of(inside)


def _has_only_new_classes(place: Place) -> bool:
    """For a model that knows none of these names, horse/day1 has the shape of new/horse."""
    if len(place.classes) < 2 or place.split_folders or by_table.is_in(place):
        return False
    return not any(place.is_class(path) or place.at(path).inner for path in place.inner)


_LAYOUTS: tuple[tuple[str | None, Callable[[Place], Readers | None]], ...] = (
    ("table", _table),
    (None, by_boxes.readers),  # one of three, which it chooses itself
    ("splits", _splits),
    (None, _wrapper),  # whichever layout the user chose
    ("class-splits", by_folder.class_splits),
    ("batches", by_folder.batches),
    ("classes", by_folder.classes),
)
