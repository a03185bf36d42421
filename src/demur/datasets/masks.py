"""Telling segmentation masks from the images that they come with."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from demur.datasets import names

_ENDING = re.compile(r"[ _.-](mask|gt|seg|segmentation)([ _-]?\d+)?$", re.IGNORECASE)


def without_mask_ending(stem: str) -> str:
    return _ENDING.sub("", stem)


def masks_among(files: Sequence[Path]) -> set[Path]:
    """`x_mask.png` beside `x.png`, and `masks/x.png` beside `images/x.png`. A name alone is not
    enough, since a photo may show a mask."""
    stems: dict[Path, dict[Path, str]] = {}
    for file in files:
        stems.setdefault(file.parent, {})[file] = file.stem
    in_image_folders = {
        (place, stem)
        for folder, found in stems.items()
        for place in _places(folder, lambda name: names.is_container(name) and not _is_masks(name))
        for stem in found.values()
    }
    masks = set()
    for folder, found in stems.items():
        neighbours, places = set(found.values()), _places(folder, _is_masks)
        for file, stem in found.items():
            bare = without_mask_ending(stem)
            is_beside_image = bare != stem and bare in neighbours
            if is_beside_image or any((place, bare) in in_image_folders for place in places):
                masks.add(file)
    return masks


def _is_masks(name: str) -> bool:
    return names.holds_masks(name) or "mask" in name.casefold()


def _places(folder: Path, is_holder: Callable[[str], bool]) -> list[tuple[Path, Path]]:
    """The way to each holder and the way on from it: alike for masks/crack and images/crack."""
    holders = (one for one in (folder, *folder.parents) if is_holder(one.name))
    return [(one.parent, folder.relative_to(one)) for one in holders]
