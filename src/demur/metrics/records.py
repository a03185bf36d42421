"""What a model said about a set of images, and the figures that follow from it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from demur.datasets.store import DecodedImages
from demur.metrics import detection
from demur.metrics.reliability import ece
from demur.runtime.verdicts import Verdicts


def mistaken_for(verdicts: Verdicts[np.ndarray], classes: Sequence[str]) -> str | None:
    """The commonest guess among the images that passed as known."""
    missed = np.bincount(verdicts.guess[~verdicts.unknown], minlength=1)
    return classes[int(missed.argmax())] if missed.any() else None


def known_figures(known: Verdicts[np.ndarray], labels: np.ndarray) -> dict[str, float]:
    correct = known.guess == labels
    return {
        "accuracy": float(correct.mean()),
        "ece": ece(known.confidence, correct),
        "false_alarm_rate": float(known.unknown.mean()),
        "aurc": detection.aurc(known.score, correct),
    }


def promise_figures(
    known: Verdicts[np.ndarray], labels: np.ndarray, is_fresh: np.ndarray
) -> dict[str, float | None]:
    """How the false-alarm rate held, and any `max_error` and `coverage`. Images that set them say
    nothing of that, so each is None unless some `is_fresh`."""

    def share(outcomes: np.ndarray, among: np.ndarray = is_fresh) -> float | None:
        return float(outcomes[among].sum() / max(1, among.sum())) if is_fresh.any() else None

    figures = {"false_alarm_rate": share(known.unknown)}
    if known.unsure is not None:
        figures["answered"] = float(known.answered.mean())
        figures["unsure"] = float(known.unsure.mean())
        figures["error_rate"] = share(known.guess != labels, is_fresh & known.answered)
    if known.label_set is not None:
        figures["coverage"] = share(known.label_set[np.arange(len(labels)), labels])
        figures["label_set_size"] = float(known.label_set.sum(axis=1).mean())
    return figures


def mistakes(
    known: Verdicts[np.ndarray], images: DecodedImages, classes: Sequence[str]
) -> list[dict[str, str]]:
    """The images whose best guess is wrong."""
    truth, guess = images.labels, known.guess
    return [
        {
            "path": images.dataset.path(row),
            "truth": classes[truth[row]],
            "guess": classes[guess[row]],
        }
        for row in np.flatnonzero(guess != truth).tolist()
    ]


def unknown_figures(
    known: Verdicts[np.ndarray], labels: np.ndarray, unknown: Verdicts[np.ndarray]
) -> dict[str, float]:
    return {
        "auroc": detection.auroc(known.score, unknown.score),
        "aupr": detection.aupr(known.score, unknown.score),
        "tnr_at_tpr95": detection.tnr_at_tpr95(known.score, unknown.score),
        "fpr_at_95": detection.fpr_at_95(known.score, unknown.score),
        "caught": float(unknown.unknown.mean()),
        "oscr": detection.oscr(known.score, known.guess == labels, unknown.score),
    }


def skipped_files(skipped: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"path": path, "error": error} for path, error in skipped]


class Figures(dict[str, Any]):
    """The JSON of a command as a dict, whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            value = self[name]
        except KeyError:
            raise AttributeError(name) from None
        return Figures(value) if isinstance(value, dict) else value
