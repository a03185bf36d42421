"""Checks of the classes that are to be learnt. They stop or warn, and change nothing."""

from collections import Counter, defaultdict
from itertools import permutations

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import listing
from demur.datasets.dataset import Dataset

_FEW_IN_A_CLASS = 5
_HEAVY_IMBALANCE = 20


def refuse_copied_classes(dataset: Dataset, keys: np.ndarray) -> None:
    """Such as `cat - Copy`. `keys` are equal for equal images."""
    owners = defaultdict(set)
    for key, label in zip(keys.tolist(), dataset.required_labels().tolist(), strict=True):
        owners[key].add(label)
    sizes = Counter(label for labels in owners.values() for label in labels)
    shared = Counter(pair for labels in owners.values() for pair in permutations(labels, 2))
    for (one, other), count in shared.items():
        if count > max(1, sizes[one] / 2):
            raise DemurError(
                f"{count} of the {sizes[one]} images of '{dataset.classes[one]}' are copies of "
                f"images of '{dataset.classes[other]}', so no model can tell these classes apart. "
                "Remove one of the two, or merge them."
            )


def warn_of_small_classes(dataset: Dataset) -> None:
    classes, counts = dataset.classes, np.bincount(dataset.required_labels())
    if thin := [name for name, n in zip(classes, counts, strict=True) if n < _FEW_IN_A_CLASS]:
        warn(
            f"Fewer than {_FEW_IN_A_CLASS} images in {listing(thin)}. Such a class is often "
            "missed or called unknown; add images."
        )
    if counts.max() >= _HEAVY_IMBALANCE * counts.min():
        warn(
            f"The classes are heavily imbalanced: '{classes[counts.argmax()]}' has {counts.max()} "
            f"images and '{classes[counts.argmin()]}' {counts.min()}. Add images of the rare ones."
        )
