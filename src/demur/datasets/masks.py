"""Telling segmentation masks from the images that they come with."""

import re
from collections.abc import Sequence
from pathlib import Path

from demur.datasets import part_names

_FOLDER_WORDS = {"masks", "labels", "annotations", "segmentations", "gt", "groundtruth", "truth"}
_ENDING = re.compile(r"[ _.-](mask|gt|seg|segmentation)([ _-]?\d+)?$", re.IGNORECASE)
# As YOLO, Pascal VOC and Cityscapes name it. `product photos` beside `labels` may be a class.
_IMAGE_FOLDER = re.compile(r"(jpe?g|png|rgb|left)?[ _-]?(images|imgs?)(8bit)?", re.IGNORECASE)


def are_images_and_their_marks(names: Sequence[str]) -> bool:
    """Whether these folders are those of a set for segmentation or detection."""
    return any(map(holds_masks, names)) and any(map(_IMAGE_FOLDER.fullmatch, names))


def holds_masks(name: str) -> bool:
    return not _FOLDER_WORDS.isdisjoint(part_names.words_of(name))


def masks_among(files: Sequence[Path]) -> set[Path]:
    """`x_mask.png` beside `x.png`, and `masks/x.png` beside `images/x.png`. A name alone is not
    enough, since a photo may show a mask."""
    stems: dict[Path, dict[Path, str]] = {}
    for file in files:
        stems.setdefault(file.parent, {})[file] = file.stem
    mask_folders = {one for one in stems if holds_masks(one.name) or "mask" in one.name.casefold()}
    in_image_folders = {
        (folder.parent, stem)
        for folder, found in stems.items()
        if part_names.is_container(folder.name) and folder not in mask_folders
        for stem in found.values()
    }
    masks = set()
    for folder, found in stems.items():
        neighbours, is_mask_folder = set(found.values()), folder in mask_folders
        for file, stem in found.items():
            bare = _ENDING.sub("", stem)
            is_beside_image = bare != stem and bare in neighbours
            if is_beside_image or (is_mask_folder and (folder.parent, bare) in in_image_folders):
                masks.add(file)
    return masks
