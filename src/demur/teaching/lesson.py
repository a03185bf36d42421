"""What a model is taught in one round, and what that changes among the images that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.base.errors import DemurError, unknown_name
from demur.base.messages import say
from demur.base.text import listing
from demur.datasets.dataset import Dataset
from demur.datasets.labels import positions_among
from demur.datasets.store import DecodedImages
from demur.model.seen import OUTLIER, SeenImages, Traces, short_keys
from demur.model.state import ModelState
from demur.model.training_features import TrainingFeatures

_GONE = -2  # the label of a forgotten class


@dataclass(frozen=True, eq=False)
class Lesson:
    state: ModelState  # before it
    classes: tuple[str, ...]  # after it
    renumbered: np.ndarray  # each old label's new one; the last is an outlier's
    known: DecodedImages | None  # labelled by position in `classes`
    outliers: DecodedImages | None
    traces: Traces  # of both, one after the other
    replaced: np.ndarray  # keys of the images that the model had seen, and is now taught again
    relabelled: int
    skipped: int

    @classmethod
    def of(
        cls,
        state: ModelState,
        known: DecodedImages | None,
        outliers: DecodedImages | None,
        forget: Sequence[str],
    ) -> "Lesson":
        """Old classes keep their order, and new ones follow."""
        skipped = sum(len(one.skipped) for one in (known, outliers) if one)
        names = [*state.classes, *(known.dataset.classes_not_among(state.classes) if known else ())]
        known = known and known.among(names)
        _refuse_two_labels(known, outliers, names)
        known, outliers = (one and _distinct(one) for one in (known, outliers))
        traces, labels = Traces.of(known, outliers), _labels(known, outliers)
        seen = SeenImages.joined(state.fitted_on, state.calibrated_on)
        taught, copies = seen.copies_of(traces)
        replaced = seen.keys[copies]

        held = state.training_features or state.training_patches
        assert held is not None
        is_forgotten = np.isin(np.arange(len(names)), positions_among(forget, names))
        staying = held.labels[held.is_fitted & ~np.isin(held.keys, replaced)]
        present = np.union1d(staying[~is_forgotten[staying]], labels[labels != OUTLIER])
        classes = tuple(names[label] for label in present)
        if emptied := [n for n in state.classes if n not in classes and n not in forget]:
            say(f"No image of {listing(emptied)} is left, so the model forgets it.")
        renumbered = np.where(is_forgotten, _GONE, positions_among(names, classes))
        renumbered = np.append(np.where(renumbered < 0, _GONE, renumbered), OUTLIER)
        relabelled = len(np.unique(taught[seen.labels[copies] != labels[taught]]))
        known = known and known.among(classes)
        return cls(
            state, classes, renumbered, known, outliers, traces, replaced, relabelled, skipped
        )

    def without(self, keys: np.ndarray) -> "Lesson":
        """Without the known images that have these keys."""
        assert self.known is not None
        known = self.known.subset(np.flatnonzero(~np.isin(self.known.keys, keys)))
        return replace(self, known=known, traces=Traces.of(known, self.outliers))

    @property
    def number(self) -> int:
        return int(self.state.record.get("taught", {}).get("rounds", 0)) + 1

    def stays(self, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Which of the model's images are neither forgotten nor taught again."""
        return (self.renumbered[labels] != _GONE) & ~np.isin(keys, self.replaced)

    def left_of(self, table: TrainingFeatures) -> TrainingFeatures:
        left = table.rows(self.stays(table.keys, table.labels))
        labels, guesses = self.renumbered[left.labels], self.renumbered[left.guesses]
        return replace(left, labels=labels, guesses=guesses)

    def seen(self) -> dict[str, Any]:
        """The new `fitted_on` and `calibrated_on`."""

        def left(seen: SeenImages) -> SeenImages:
            rows = self.stays(seen.keys, seen.labels)
            labels = self.renumbered[seen.labels[rows]].astype(np.int32)
            return SeenImages(seen.keys[rows], seen.fingerprints[rows], labels)

        new = SeenImages.from_traces(self.traces, _labels(self.known, self.outliers))
        return {
            "fitted_on": SeenImages.joined(left(self.state.fitted_on), new),
            "calibrated_on": left(self.state.calibrated_on),
        }

    def record(self, before: TrainingFeatures, after: TrainingFeatures) -> dict[str, Any]:
        """The tables hold the same rows, with the old model's verdicts and with the new one's.
        An old class is measured on its old images alone, so that the two figures compare."""
        figures = {}
        for label, name in enumerate(self.classes):
            rows = after.is_fitted & (after.labels == label)
            is_old = rows & (after.rounds < self.number)
            figures[name] = {"images": int(rows.sum())}
            figures[name] |= _figures(after, is_old if is_old.any() else rows, "")
            figures[name] |= _figures(before, is_old, "_before")
        return {
            "rounds": self.number,
            "images": len(self.known or ()),
            "relabelled": self.relabelled,
            "outliers": len(self.outliers or ()),
            "skipped": self.skipped,
            "added": [name for name in self.classes if name not in self.state.classes],
            "forgotten": [name for name in self.state.classes if name not in self.classes],
            "classes": figures,
        }


def forgotten_classes(state: ModelState, forget: Sequence[str]) -> list[str]:
    """As the model spells them."""
    positions = positions_among(forget, state.classes)
    for name in np.array(forget, object)[positions < 0]:
        raise unknown_name("class", name, state.classes)
    return [state.classes[position] for position in positions]


def _figures(table: TrainingFeatures, rows: np.ndarray, suffix: str) -> dict[str, Any]:
    columns = {"accuracy": table.guesses == table.labels, "false_alarms": table.unknown}
    return {k + suffix: float(v[rows].mean()) if rows.any() else None for k, v in columns.items()}


def _labels(known: DecodedImages | None, outliers: DecodedImages | None) -> np.ndarray:
    of_outliers = np.full(len(outliers or ()), OUTLIER)
    return np.concatenate([known.labels, of_outliers]) if known else of_outliers


def _distinct(images: DecodedImages) -> DecodedImages:
    return images.subset(np.sort(np.unique(images.keys, return_index=True)[1]))


def _refuse_two_labels(
    known: DecodedImages | None, outliers: DecodedImages | None, classes: Sequence[str]
) -> None:
    places: list[tuple[Dataset, int]] = []
    keys: list[int] = []
    for images in filter(None, (known, outliers)):
        places += [(images.dataset, row) for row in range(len(images))]
        keys += short_keys(images.keys).tolist()
    labels, first = _labels(known, outliers), {}  # type: ignore[var-annotated]
    for row, key in enumerate(keys):
        if labels[other := first.setdefault(key, row)] != labels[row]:
            names = [*(f"'{name}'" for name in classes), "an outlier"]
            one, two = (
                f"{names[labels[k]]} ({places[k][0].path(places[k][1])})" for k in (other, row)
            )
            raise DemurError(f"One image is given as {one} and as {two}. Keep one of the two.")
