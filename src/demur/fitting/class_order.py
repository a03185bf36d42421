"""Which class each output of a foreign network stands for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import nn

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.base.text import canonical, listing, natural_key
from demur.datasets.dataset import Dataset
from demur.datasets.labels import positions_among

_LEAST_IMAGES = 10
_LEAST_LEAD = 0.2  # of the likeliest class over chance, in a network that has been trained


def declared_names(
    network: nn.Module, dataset: Dataset, classes: Sequence[str] | None
) -> list[str] | None:
    """The outputs' names by `classes=`, or else by the network itself, if those fit the data."""
    if classes is not None:
        names = _in_order(classes)
        if len(set(names)) < len(names):
            raise DemurError("classes= names a class twice.")
        if others := dataset.classes_not_among(names):
            raise DemurError(f"The data has classes that are not in classes=: {listing(others)}.")
        return names
    for attribute, names in _own_names(network).items():
        if not dataset.classes_not_among(names) and len(set(names)) == len(names):
            say(f"The classes are in the order of the network's {attribute}.")
            return names
        if not (names[0] == "LABEL_0" or all(name.isdecimal() for name in dataset.classes)):
            say(
                f"The network's {attribute} ({listing(names, 4)}) does not name the data's classes "
                f"({listing(list(dataset.classes), 4)}), so its answers must bear their order out."
            )
    return None


def usual_order(dataset: Dataset) -> list[str]:
    """As the data declares it; or, for files, as torchvision's ImageFolder sorts them."""
    is_files = not isinstance(dataset.items, np.ndarray) and dataset.origin is not None
    return sorted(dataset.classes) if is_files and not dataset.is_ordered else list(dataset.classes)


def is_undecided(probabilities: np.ndarray) -> bool:
    """An untrained network can tell easy classes apart by luck, but hardly favours any."""
    return bool(probabilities.max(axis=1).mean() < 1 / probabilities.shape[1] + _LEAST_LEAD)


def checked_order(
    names: list[str], labels: np.ndarray, probabilities: np.ndarray, is_declared: bool
) -> list[str]:
    """The order that the network's guesses bear out. `labels` are positions in `names`."""
    counts = np.zeros((len(names), len(names)))
    np.add.at(counts, (probabilities.argmax(axis=1), labels), 1)
    unmoved = np.arange(len(names))
    # In a tie, a class stays where it is.
    best = linear_sum_assignment(counts + 0.5 * np.eye(len(names)), maximize=True)[1]

    def shares(order: np.ndarray) -> tuple[float, float]:
        """Of the images of the classes that it moves, those right before and after."""
        moved = np.flatnonzero(order != unmoved)
        total = counts[:, moved].sum()
        if total < _LEAST_IMAGES:
            return 1, 0
        return counts[moved, moved].sum() / total, counts[moved, order[moved]].sum() / total

    for key in () if is_declared else (natural_key, str.casefold, str):
        other = sorted(names, key=key)  # type: ignore[arg-type]
        order = positions_among(other, names)
        before, after = shares(order)
        is_as_good = counts[unmoved, order].sum() >= 0.95 * counts[unmoved, best].sum()
        if is_as_good and after >= max(0.6, 3 * before):
            say(f"The network's answers fit the class order {listing(other, 12)}.")
            return other
    before, after = shares(best)
    if after >= max(0.6, 3 * before) and not is_undecided(probabilities):
        raise DemurError(
            f"The class order does not fit the network: it names {before:.0%} of the affected "
            f"images correctly, and would name {after:.0%} with "
            f"classes={[names[index] for index in best]}. Check classes= against its training. "
            "If they are right, give check=False."
        )
    return names


def _own_names(network: nn.Module) -> dict[str, list[str]]:
    found = {
        "id2label": getattr(getattr(network, "config", None), "id2label", None),
        "label_names": getattr(network, "pretrained_cfg", {}).get("label_names"),
    }
    for attribute in ("classes", "class_names", "class_to_idx", "idx_to_class", "names", "labels"):
        found[attribute] = getattr(network, attribute, None)
    usable = (list, tuple, Mapping, np.ndarray)
    return {name: _in_order(v) for name, v in found.items() if isinstance(v, usable) and len(v)}


def _in_order(names: Any) -> list[str]:
    """From a list, or a dict between names and positions in either direction."""
    if isinstance(names, Mapping):
        if all(isinstance(value, int) for value in names.values()):
            names = sorted(names, key=names.__getitem__)
        else:
            names = [names[key] for key in sorted(names, key=lambda key: natural_key(str(key)))]
    return [canonical(str(name)) for name in names]
