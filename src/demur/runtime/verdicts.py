"""What a model says of a batch of images (`Verdicts`), and of one (a `Prediction`)."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any, Generic, TypeVar

import numpy as np

from demur.images.boxes import Box
from demur.images.sources import Part

Array = TypeVar("Array")
COLUMNS = ("probabilities", "score", "p_value", "unknown")  # those that every model gives
_ON_REQUEST = ("unsure", "label_set", "top", "frame", "box")


@dataclass(frozen=True)
class Prediction:
    """One image's row. If it could not be read, it holds only `error` and where it is.

    Attributes:
        path: the file, or the set's name and the image's position.
        label: the class, or None when unknown or unsure.
        best_guess, confidence: the likeliest class and its probability, known or not.
        score: higher is more unknown.
        p_value: the share of known images that score at least as high.
        unknown: whether `p_value` is at most the false-alarm rate.
        error: why the image could not be read.
        unsure: with `max_error`: the image looks known, but a person should name its class.
        label_set: with `coverage`: the classes that it may be, the likeliest first.
        top: with `top`: the likeliest classes and their probabilities, in falling order.
        frame: in a video or another file of many frames, its number from 0.
        box: for a box, its x, y, width and height in the upright image's pixels.
    """

    path: str
    label: str | None = None
    best_guess: str | None = None
    confidence: float | None = None
    score: float | None = None
    p_value: float | None = None
    unknown: bool | None = None
    error: str | None = None
    unsure: bool | None = None
    label_set: list[str] | None = None
    top: dict[str, float] | None = None
    frame: int | None = None
    box: Box | None = None
    # Columns that an unreadable image has no value for, but shares with the rows beside it.
    _blank: InitVar[Sequence[str]] = ()

    def __post_init__(self, _blank: Sequence[str]) -> None:
        object.__setattr__(self, "_blank", _blank)

    def as_dict(self) -> dict[str, Any]:
        """The command's columns, in order: those after `error` only where they apply."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        values["box"] = self.box and list(self.box)
        return {
            name: value
            for name, value in values.items()
            if name not in _ON_REQUEST or value is not None or name in vars(self)["_blank"]
        }


def full_path(row: Prediction) -> str:
    """With its frame or box, as in `line.mp4#frame=12`."""
    return f"{row.path}{Part(row.frame, row.box)}"


@dataclass(eq=False)
class Verdicts(Generic[Array]):
    """For N images, as tensors or as arrays."""

    probabilities: Array  # (N, classes)
    score: Array  # (N,); higher is more unknown
    p_value: Array  # (N,)
    unknown: Array  # (N,)
    unsure: Array | None = None  # (N,)
    label_set: Array | None = None  # (N, classes), true for those in the set
    heat_map: Array | None = None  # (N, rows, columns), a value for each patch
    features: Array | None = None  # (N, features), to find similar images with
    reason: Array | None = None  # (N,), what raised the score most

    @staticmethod
    def joined(batches: Sequence["Verdicts[np.ndarray]"]) -> "Verdicts[np.ndarray]":
        columns = [batch.columns() for batch in batches]
        return Verdicts(
            **{name: np.concatenate([one[name] for one in columns]) for name in columns[0]}
        )

    def columns(self) -> dict[str, Array]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def changed(self, **columns: Array) -> "Verdicts[Array]":
        return replace(self, **columns)

    def map(self, change: Callable[[Any], Any]) -> "Verdicts[Any]":
        return Verdicts(**{name: change(column) for name, column in self.columns().items()})

    def rows(self, indices: np.ndarray) -> "Verdicts[np.ndarray]":
        return self.map(lambda column: column[indices])

    def numpy(self) -> "Verdicts[np.ndarray]":
        return self.map(lambda column: column.cpu().numpy())

    @property
    def guess(self: "Verdicts[Any]") -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def confidence(self: "Verdicts[Any]") -> np.ndarray:
        return np.nan_to_num(self.probabilities.max(axis=1))

    @property
    def answered(self: "Verdicts[Any]") -> np.ndarray:
        return ~self.unknown if self.unsure is None else ~(self.unknown | self.unsure)


def predictions(
    paths: Sequence[str], verdicts: Verdicts[np.ndarray], classes: Sequence[str], top: int | None
) -> list[Prediction]:
    guesses, confidences, answered = verdicts.guess, verdicts.confidence, verdicts.answered
    rows = []
    for index, path in enumerate(paths):
        guess = classes[guesses[index]]
        row = Prediction(
            path,
            label=guess if answered[index] else None,
            best_guess=guess,
            confidence=float(confidences[index]),
            score=float(verdicts.score[index]),
            p_value=float(verdicts.p_value[index]),
            unknown=bool(verdicts.unknown[index]),
            **_further_fields(verdicts, index, classes, top),
        )
        rows.append(row)
    return rows


def _further_fields(
    verdicts: Verdicts[np.ndarray], index: int, classes: Sequence[str], top: int | None
) -> dict[str, Any]:
    further: dict[str, Any] = {}
    if verdicts.unsure is not None:
        further["unsure"] = bool(verdicts.unsure[index])
    if verdicts.label_set is None and top is None:
        return further
    chances = np.nan_to_num(verdicts.probabilities[index])
    likeliest = np.argsort(-chances, kind="stable")
    if verdicts.label_set is not None:
        further["label_set"] = [classes[k] for k in likeliest if verdicts.label_set[index, k]]
    if top is not None:
        further["top"] = {classes[k]: float(chances[k]) for k in likeliest[:top]}
    return further
