"""The groups of images that each view of the page offers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from demur.base.text import counted
from demur.labelling.table import REFUSED

MOST_SHOWN = 48  # at once; what is named must have been seen
_MOST_UNSURE = 48


@dataclass(frozen=True)
class Group:
    title: str
    note: str
    numbers: Sequence[int]
    suggestion: str | None = None
    label: str | None = None  # that all of them have, where that is why they stand together


@dataclass(frozen=True, eq=False)
class Guesses:
    """For the images that are read. A labelled image's guess is made without its label."""

    names: Mapping[int, str]
    confidence: Mapping[int, float]
    suspects: Sequence[int] = ()

    def commonest(self, numbers: Iterable[int]) -> str | None:
        """The guess for more than half of them."""
        names = [self.names.get(number) for number in numbers]
        best = max(set(names), key=names.count, default=None)
        return best if 2 * names.count(best) > len(names) else None


def of_review(figures: Mapping[str, Any], numbers: Mapping[str, int]) -> list[Group]:
    found = [
        Group(
            f"New kind {place}",
            f"{counted(len(kind['paths']), 'image')}, nearest to {kind['nearest_class']}. Name "
            "them, or refuse them.",
            [numbers[path] for path in kind["paths"]],
        )
        for place, kind in enumerate(figures["groups"], 1)
    ]
    grouped = {path for kind in figures["groups"] for path in kind["paths"]}
    others = dict.fromkeys([*figures["lone"], *figures["flagged"]])
    note = "The model calls each of these unknown. Name those that belong; refuse the others."
    return _paged(
        [*found, Group("Unknown", note, [numbers[p] for p in others if p not in grouped])]
    )


def similar(groups: Iterable[Sequence[int]]) -> list[Group]:
    note = "Untick any that do not belong, and name the rest."
    return [Group("Similar images", note, numbers) for numbers in groups]


def untouched(groups: Iterable[Group], labelled: Mapping[int, str]) -> list[Group]:
    """A group is done once any of it has a label, and back if that is undone."""
    return [group for group in groups if not any(number in labelled for number in group.numbers)]


def by_guess(guesses: Guesses, unlabelled: Iterable[int]) -> list[Group]:
    note = "The surest come first. Untick those that are wrong, and confirm the rest."
    parts = _parted(_least_sure_first(guesses, unlabelled)[::-1], guesses.names.__getitem__)
    return _paged(Group(f"Taken for {name}", note, own, name) for name, own in parts.items())


def unsure(guesses: Guesses, unlabelled: Iterable[int]) -> list[Group]:
    note = "The model is least sure of these, so it learns most from them."
    doubtful = _least_sure_first(guesses, unlabelled)[:_MOST_UNSURE]
    parts = _parted(doubtful, guesses.names.__getitem__)
    return [Group(f"Perhaps {name}", note, own, name) for name, own in parts.items()]


def mislabelled(
    guesses: Guesses, labels: Mapping[int, str], confirmed: Mapping[int, str]
) -> list[Group]:
    note = "Give them the right name. If they have it, give it again, and they leave this list."
    suspects = [number for number in guesses.suspects if confirmed.get(number) != labels[number]]
    parts = _parted(suspects, lambda number: (labels[number], guesses.names[number]))
    return _paged(
        Group(f"Labelled {label}, but like {guess}", note, own)
        for (label, guess), own in parts.items()
    )


def by_label(labels: Mapping[int, str], classes: Sequence[str]) -> list[Group]:
    parts = _parted(labels, labels.__getitem__)
    note = "Tick any that need another name."
    return _paged(
        Group(name or "To refuse", note, parts[name], label=name)
        for name in (*classes, REFUSED)
        if name in parts
    )


def _least_sure_first(guesses: Guesses, numbers: Iterable[int]) -> list[int]:
    return sorted(filter(guesses.names.__contains__, numbers), key=guesses.confidence.__getitem__)


def _parted(numbers: Iterable[int], key: Callable[[int], Any]) -> dict[Any, list[int]]:
    parts: dict[Any, list[int]] = {}
    for number in numbers:
        parts.setdefault(key(number), []).append(number)
    return parts


def _paged(groups: Iterable[Group]) -> list[Group]:
    return [
        replace(group, numbers=group.numbers[start : start + MOST_SHOWN])
        for group in groups
        for start in range(0, len(group.numbers), MOST_SHOWN)
    ]
