"""Telling segmentation masks from the images that they come with."""

import re
from collections.abc import Sequence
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
    mask_folders = {f for f in stems if names.holds_masks(f.name) or "mask" in f.name.casefold()}
    in_image_folders = {
        (folder.parent, stem)
        for folder, found in stems.items()
        if names.is_container(folder.name) and folder not in mask_folders
        for stem in found.values()
    }
    masks = set()
    for folder, found in stems.items():
        neighbours, is_mask_folder = set(found.values()), folder in mask_folders
        for file, stem in found.items():
            bare = without_mask_ending(stem)
            is_beside_image = bare != stem and bare in neighbours
            if is_beside_image or (is_mask_folder and (folder.parent, bare) in in_image_folders):
                masks.add(file)
    return masks
