"""Readers for the layouts in which benchmark sets are published."""

from pathlib import Path
from typing import Any

import numpy as np

from demur.base.errors import DemurError
from demur.datasets.dataset import Dataset
from demur.datasets.readers import folders
from demur.images.arrays import as_batch
from demur.images.decode import decode
from demur.images.depth import Levels

NOISE_IMAGES = 10_000


def torchvision_set(kind: str, root: Path, split: str, download: bool = False) -> Any:
    from torchvision import datasets

    which = {"train": split == "train"} if kind.startswith(("CIFAR", "MNIST")) else {"split": split}
    return getattr(datasets, kind)(str(root), download=download, **which)


def read_torchvision(kind: str, place: Path, split: str) -> Dataset:
    if kind == "Food101" and split == "test":  # as an unknown set, the paper takes all 101,000
        return read_images(place / "images", split)
    found = torchvision_set(kind, place.parents[kind == "DTD"], split)
    if hasattr(found, "data"):
        labels = found.targets if hasattr(found, "targets") else found.labels
        return Dataset.of(kind, as_batch(found.data, kind), labels, getattr(found, "classes", None))
    return Dataset.of(kind, list(map(Path, found._image_files)), found._labels, found.classes)


def read_images(place: Path, split: str) -> Dataset:
    return folders.read_unlabelled(place, place.name)


def read_bordered(place: Path, split: str) -> Dataset:
    """ODIN's cropped sets are 36 x 36 with a flat 2-pixel border, itself a giveaway."""
    images = []
    for path in folders.image_files(place):
        pixels = np.asarray(decode(path, Levels()))
        if pixels.shape[:2] == (36, 36):
            border = np.ones((36, 36), dtype=bool)
            border[2:34, 2:34] = False
            if np.ptp(pixels[border], axis=0).any():
                raise DemurError(f"{path} is 36 x 36 but lacks the flat border of ODIN's crops.")
            pixels = pixels[2:34, 2:34]
        if pixels.shape[:2] != (32, 32):
            raise DemurError(f"{path} is not one of ODIN's 36 x 36 crops.")
        images.append(pixels)
    if not images:
        raise DemurError(f"There are no images in {place}.")
    return Dataset.of(place.name, np.stack(images))


def read_cub(place: Path, split: str) -> Dataset:
    paths, is_train = (
        dict(line.split() for line in (place / name).read_text().splitlines() if line.strip())
        for name in ("images.txt", "train_test_split.txt")
    )
    chosen = [path for key, path in paths.items() if (is_train[key] == "1") == (split == "train")]
    labels = [path.split("/")[0] for path in chosen]
    return Dataset.of(place.name, [place / "images" / path for path in chosen], labels)


def read_image_list(place: Path, split: str) -> Dataset:
    """OpenOOD's lines of `path label`, relative to images_classic/."""
    rows = [line.rsplit(maxsplit=1) for line in place.read_text().splitlines() if line.strip()]
    images = place.parents[2] / "images_classic"
    return Dataset.of(place.stem, [images / path for path, _ in rows], [label for _, label in rows])


def noise(kind: str, place: Path, split: str) -> Dataset:
    """U[0, 1], or N(0.5, 1) clipped to [0, 1], as in the ODIN paper."""
    random, shape = np.random.default_rng(split == "train"), (NOISE_IMAGES, 32, 32, 3)
    if kind == "uniform":
        return Dataset.of(kind, random.integers(0, 256, shape, dtype=np.uint8))
    values = (random.standard_normal(shape, dtype=np.float32) + 0.5).clip(0, 1)
    return Dataset.of(kind, (values * 255).round().astype(np.uint8))
