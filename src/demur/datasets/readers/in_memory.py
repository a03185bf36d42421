"""Images and labels as Python code holds them: arrays, lists, pairs and PyTorch's data sets."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from demur.base.errors import DemurError
from demur.datasets import columns
from demur.datasets.dataset import Dataset
from demur.datasets.options import DataOptions
from demur.images import arrays
from demur.images.image_files import is_deep
from demur.images.sources import NamedBytes, Source


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_pixels(data: Any) -> bool:
    """An array or tensor, but not one of paths."""
    return arrays.is_array(data) and not (isinstance(data, np.ndarray) and data.dtype.kind in "OU")


def is_one_image(data: Any) -> bool:
    if is_pixels(data):
        return data.ndim in (2, 3)
    return is_path(data) or isinstance(data, bytes | Image.Image)


def is_images_and_labels(data: Any) -> bool:
    """`(images, labels[, classes])`, and not two or three images or examples."""
    if not (isinstance(data, tuple) and len(data) in (2, 3)):
        return False
    is_batch = isinstance(data[0], list) or getattr(data[0], "ndim", 0) == 4
    return not is_one_image(data[1]) or (is_batch and getattr(data[1], "ndim", 0) == 2)


def is_collection(data: Any) -> bool:
    return isinstance(data, Iterable) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def sources_of(images: Any, options: DataOptions) -> Any:
    if is_pixels(images):
        return arrays.as_batch(images, "The array of images")
    if not is_collection(images) or is_path(images):
        raise DemurError(f"Expected images, not a {type(images).__name__}.")
    sources: list[Source] = []
    for image in images_of(images, options):
        name = f"image {len(sources)}"
        found = arrays.as_batch(image, name) if _is_batch(image) else [source_of(image, name)]
        sources.extend(found)
    if not sources:
        raise DemurError("The list of images is empty.")
    return sources


def source_of(item: Any, name: str) -> Source:
    if is_path(item):
        return Path(item)
    if isinstance(item, bytes | Image.Image):
        return _file_of_deep_colour(item) or item
    if arrays.is_array(item):
        return arrays.as_image(item, name)
    raise DemurError(f"{name} is a {type(item).__name__}, not a path, a PIL image or an array.")


def images_of(data: Any, options: DataOptions) -> Iterator[Any]:
    return (image for image, _ in _examples(data, replace(options, label_column="")))


def read_examples(data: Any, options: DataOptions) -> Dataset:
    """From whatever yields an image with its label, a batch of each, or images alone."""
    examples = list(_examples(data, options))
    sources = sources_of([image for image, _ in examples], options)
    if all(label is None for _, label in examples):
        return Dataset.of("images", sources)
    labels: list[Any] = []
    for image, label in examples:
        labels += list(label) if _is_batch(image) and label is not None else [label]
    dataset = Dataset.of("images", sources, labels)
    # The names apply if the labels are their positions, which a target_transform undoes.
    base = _underlying(data)[0]
    base = _underlying(base.dataset)[0] if hasattr(base, "batch_size") else base
    classes = getattr(base, "classes", None)
    if classes is None or getattr(base, "target_transform", None) is not None:
        return dataset
    if not all(name.isdecimal() and int(name) < len(classes) for name in dataset.classes):
        return dataset
    return replace(Dataset.of("images", dataset.items, labels, classes), is_ordered=True)


def _examples(data: Any, options: DataOptions) -> Iterator[tuple[Any, Any]]:
    """Each image, or batch of images, with its label or None."""
    base, indices = _underlying(data)
    # torchvision's transforms prepare images for some other network; demur prepares its own.
    if type(base).__module__.startswith("torchvision.") and hasattr(base, "transform"):
        base = copy.copy(base)
        base.transform = None
        if hasattr(base, "transforms") and base.target_transform is None:
            base.transforms = None
        if hasattr(base, "samples") and base.loader.__module__.startswith("torchvision."):
            base.loader = Path
    if indices is None and not isinstance(base, Iterable):
        indices = range(len(base))
    is_lent = indices is None and not isinstance(base, Sequence)
    for item in base if indices is None else (base[index] for index in indices):
        image, label = _image_and_label(item, options)
        yield snapshot(image) if is_lent else image, label


def _underlying(data: Any) -> tuple[Any, Iterable[int] | None]:
    """The data set beneath any of PyTorch's Subsets, and which of its items they keep."""
    if type(data).__name__ != "Subset" or not type(data).__module__.startswith("torch."):
        return data, None
    base, outer = _underlying(data.dataset)
    kept = None if outer is None else list(outer)
    return base, [int(index) if kept is None else kept[index] for index in data.indices]


def _image_and_label(item: Any, options: DataOptions) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys, values = list(map(str, item)), list(item.values())
        image, label = (
            columns.one_of(columns.matching(keys, role, options), "An item", keys, role, options)
            for role in ("path", "label")
        )
        if image is not None:
            return values[image], None if label is None else values[label]
    if isinstance(item, np.ndarray) and not is_pixels(item) and item.size == 1:
        return item.item(), None
    if isinstance(item, tuple | list) and item and (is_one_image(item[0]) or _is_batch(item[0])):
        if len(item) == 1:
            return item[0], None
        # A list of paths is not an example: its second image would be dropped as a label.
        is_image = is_one_image(item[1]) and not _is_batch(item[0])
        if not is_image or (isinstance(item[1], str) and not Path(item[1]).suffix):
            return item[0], item[1]
    return item, None


def _is_batch(image: Any) -> bool:
    return is_pixels(image) and image.ndim == 4


def snapshot(image: Any) -> Any:
    """A copy of what its owner may refill, move to another frame or close."""
    if isinstance(image, Image.Image):
        with suppress(OSError, ValueError):  # decoding will name the damage
            if content := _file_of_deep_colour(image):
                return content
            copied = image.copy()
            vars(copied)["filename"] = getattr(image, "filename", "")
            return copied
    return arrays.to_numpy(image).copy() if is_pixels(image) else image


def _file_of_deep_colour(image: Any) -> NamedBytes | None:
    """Pillow would load the high bytes alone."""
    stream, is_one = getattr(image, "fp", None), not getattr(image, "is_animated", False)
    if not (stream and is_one and image.mode.startswith("RGB") and is_deep(image)) or stream.closed:
        return None
    stream.seek(0)
    return NamedBytes.of(stream.read(), image.filename)
