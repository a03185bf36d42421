"""What a model said about a set of images, and the figures that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from demur.metrics import detection
from demur.metrics.reliability import ece


@dataclass(frozen=True, eq=False)
class Judged:
    score: np.ndarray
    p_value: np.ndarray
    unknown: np.ndarray
    guess: np.ndarray
    confidence: np.ndarray
    label: np.ndarray  # -1 where the image is of no known class

    def __len__(self) -> int:
        return len(self.score)

    @property
    def correct(self) -> np.ndarray:
        return self.guess == self.label

    def mistaken_for(self, classes: Sequence[str]) -> str | None:
        """The commonest guess among the images that passed as known."""
        missed = np.bincount(self.guess[~self.unknown], minlength=1)
        return classes[int(missed.argmax())] if missed.any() else None

    def rows(self, indices: np.ndarray) -> "Judged":
        return Judged(*(getattr(self, field.name)[indices] for field in fields(self)))

    @classmethod
    def cat(cls, parts: Sequence["Judged"]) -> "Judged":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


def known_figures(known: Judged) -> dict[str, float]:
    return {
        "accuracy": float(known.correct.mean()),
        "ece": ece(known.confidence, known.correct),
        "false_alarm_rate": float(known.unknown.mean()),
        "aurc": detection.aurc(known.score, known.correct),
    }


def unknown_figures(known: Judged, unknown: Judged) -> dict[str, float]:
    return {
        "auroc": detection.auroc(known.score, unknown.score),
        "aupr": detection.aupr(known.score, unknown.score),
        "tnr_at_tpr95": detection.tnr_at_tpr95(known.score, unknown.score),
        "fpr_at_95": detection.fpr_at_95(known.score, unknown.score),
        "caught": float(unknown.unknown.mean()),
        "oscr": detection.oscr(known.score, known.correct, unknown.score),
    }


class Figures(dict):
    """The JSON of a command as a dict, whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> object:
        try:
            value = self[name]
        except KeyError:
            raise AttributeError(name) from None
        return Figures(value) if isinstance(value, dict) else value
