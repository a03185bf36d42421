"""The page of `review`: each group beside the nearest known class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.analysis.review.unlabelled import PileReview
from demur.base.files import PathLike
from demur.images.decode import Source
from demur.model.model import Model
from demur.report import rendering
from demur.report.cards import Gallery, NearestExamples, Picture
from demur.runtime.verdicts import Prediction

MOST_GROUPS, MOST_IN_GROUP, MOST_LONE = 20, 18, 48
_KNOWN_SHOWN = 6


@dataclass(frozen=True)
class _Group:
    figures: Mapping[str, Any]
    pictures: list[Picture]
    known: list[Picture]


def write_review(
    path: PathLike,
    model: Model,
    figures: Mapping[str, Any],
    found: PileReview,
    features: np.ndarray,
    rows: Sequence[Prediction],
    source: Callable[[int], Source],
) -> None:
    def picture(row: int, caption: str = "") -> Picture:
        return Picture.of(source(row), model.preprocess, caption, rows[row].path)

    groups, examples = [], NearestExamples(model.parts)
    for described, members in zip(figures["groups"][:MOST_GROUPS], found.groups, strict=False):
        shown = _distinct_first(members, found.burst_of)[:MOST_IN_GROUP]
        label = model.classes.index(described["nearest_class"])
        known = examples.beside(features[shown].mean(axis=0), _KNOWN_SHOWN, label)
        groups.append(_Group(described, list(map(picture, shown)), known))
    strangest = sorted(found.lone, key=lambda row: -(rows[row].score or 0))[:MOST_LONE]
    lone = Gallery(
        "Lone strangers",
        "Flagged, but like few other images here. Some are false alarms. The strangest come first.",
        [[picture(row, f"nearest: {rows[row].best_guess}")] for row in strangest],
        len(found.lone),
    )
    pictures = [one for group in groups for one in (*group.pictures, *group.known)]
    pictures += [one for (one,) in lone.cases]
    rendering.write(
        path, "review.html", pictures, title="Review", figures=figures, groups=groups, lone=lone
    )


def _distinct_first(rows: np.ndarray, burst_of: np.ndarray) -> np.ndarray:
    is_repeat = np.ones(len(rows), bool)
    is_repeat[np.unique(burst_of[rows], return_index=True)[1]] = False
    return rows[np.argsort(is_repeat, kind="stable")]
