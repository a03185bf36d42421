"""The answer for a batch of images, and for one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Array = TypeVar("Array")


@dataclass(frozen=True)
class Prediction:
    """One image's answer. If it could not be read, only `path` and `error` are set.

    Attributes:
        path: the file, or the set's name and the image's position.
        label: the class, or None when unknown.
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

    def as_dict(self) -> dict[str, Any]:
        """The fields, in the order of the command's columns."""
        return asdict(self)


@dataclass(frozen=True)
class RankedPrediction(Prediction):
    """A Prediction with `top`: the likeliest classes and their probabilities, in falling order."""

    top: dict[str, float] | None = None


class Verdicts(NamedTuple, Generic[Array]):
    """The answers for N images, as tensors or as arrays."""

    probabilities: Array  # (N, classes)
    score: Array  # (N,); higher is stranger
    p_value: Array  # (N,)
    unknown: Array  # (N,)

    @property
    def guess(self: "Verdicts[Any]") -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def confidence(self: "Verdicts[Any]") -> np.ndarray:
        return np.nan_to_num(self.probabilities.max(axis=1))

    def rows(self: "Verdicts[Any]", indices: np.ndarray) -> "Verdicts[np.ndarray]":
        return Verdicts(*(column[indices] for column in self))

    def numpy(self: "Verdicts[Any]") -> "Verdicts[np.ndarray]":
        return Verdicts(*(column.cpu().numpy() for column in self))


def predictions(
    paths: Sequence[str], verdicts: Verdicts[np.ndarray], classes: Sequence[str], top: int | None
) -> list[Prediction]:
    guesses, confidences = verdicts.guess, verdicts.confidence
    rows = []
    for index, path in enumerate(paths):
        guess, unknown = classes[guesses[index]], bool(verdicts.unknown[index])
        row = Prediction(
            path,
            label=None if unknown else guess,
            best_guess=guess,
            confidence=float(confidences[index]),
            score=float(verdicts.score[index]),
            p_value=float(verdicts.p_value[index]),
            unknown=unknown,
        )
        if top is not None:
            chances = np.nan_to_num(verdicts.probabilities[index])
            likeliest = np.argsort(-chances, kind="stable")[:top]
            row = RankedPrediction(
                **vars(row), top={classes[k]: float(chances[k]) for k in likeliest}
            )
        rows.append(row)
    return rows
