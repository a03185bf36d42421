"""The answer for a batch of images, and for one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Array = TypeVar("Array")


@dataclass(frozen=True)
class Prediction:
    """One image's answer. If it could not be read, only `path` and `error` are set.

    Attributes:
        path: the file, or the set's name and the image's position.
        label: the class, or None when unknown or unsure.
        best_guess, confidence: the likeliest class and its probability, known or not.
        score: higher is stranger.
        p_value: the share of known images that are at least as strange.
        unknown: whether `p_value` is at most the false-alarm rate.
        error: why the image could not be read.
    """

    path: str
    label: str | None = None
    best_guess: str | None = None
    confidence: float | None = None
    score: float | None = None
    p_value: float | None = None
    unknown: bool | None = None
    error: str | None = None

    @property
    def unsure(self) -> bool | None:
        """With `max_error`: the image looks known, but a person should name its class."""
        return None

    @property
    def label_set(self) -> list[str] | None:
        """With `coverage`: the classes that it may be, the likeliest first."""
        return None

    @property
    def top(self) -> dict[str, float] | None:
        """With `top`: the likeliest classes and their probabilities, in falling order."""
        return None

    def as_dict(self) -> dict[str, Any]:
        """The fields, in the order of the command's columns."""
        return asdict(self)


@dataclass(frozen=True)
class FullPrediction(Prediction):
    """A Prediction with those further fields that were `asked` for."""

    unsure: bool | None = None
    label_set: list[str] | None = None
    top: dict[str, float] | None = None
    asked: tuple[str, ...] = field(default=(), repr=False)

    def as_dict(self) -> dict[str, Any]:
        names = [one.name for one in fields(Prediction)]
        return {name: getattr(self, name) for name in (*names, *self.asked)}


class _Always(NamedTuple, Generic[Array]):
    probabilities: Array  # (N, classes)
    score: Array  # (N,); higher is stranger
    p_value: Array  # (N,)
    unknown: Array  # (N,)


class Verdicts(_Always[Array]):
    """The answers for N images, as tensors or as arrays. It unpacks as the four columns that
    every model gives."""

    unsure: Array | None = None  # (N,)
    label_set: Array | None = None  # (N, classes), true for those in the set
    heat_map: Array | None = None  # (N, rows, columns), a value for each patch

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Verdicts[Any]":
        verdicts = cls(*(columns[name] for name in cls._fields))
        vars(verdicts).update({k: v for k, v in columns.items() if k not in cls._fields})
        return verdicts

    @classmethod
    def joined(cls, batches: Sequence["Verdicts[np.ndarray]"]) -> "Verdicts[np.ndarray]":
        columns = [batch.columns() for batch in batches]
        return cls.of({name: np.concatenate([one[name] for one in columns]) for name in columns[0]})

    def columns(self) -> dict[str, Array]:
        return {**self._asdict(), **vars(self)}

    def changed(self, **columns: Array) -> "Verdicts[Array]":
        return self.of({**self.columns(), **columns})

    def map(self, change: Callable[[Any], Any]) -> "Verdicts[Any]":
        return self.of({name: change(column) for name, column in self.columns().items()})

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
        )
        rows.append(extended(row, _further_fields(verdicts, index, classes, top)))
    return rows


def extended(row: Prediction, further: Mapping[str, Any]) -> Prediction:
    return FullPrediction(**vars(row), **further, asked=tuple(further)) if further else row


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
