"""The page of `review`: each group beside the nearest known class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.analysis.review.unlabelled import Review
from demur.base.files import PathLike
from demur.images.decode import Source
from demur.model.model import Model
from demur.report import rendering
from demur.report.cards import Gallery, NearestExamples, Picture
from demur.runtime.verdicts import Prediction

MOST_GROUPS, MOST_IN_GROUP, MOST_LONE = 20, 18, 48
_KNOWN_SHOWN = _LEAST_TYPICAL_SHOWN = 6


@dataclass(frozen=True)
class _Group:
    figures: Mapping[str, Any]
    pictures: list[Picture]
    least_typical: list[Picture]
    known: list[Picture]


def write_review(
    path: PathLike,
    model: Model,
    figures: Mapping[str, Any],
    found: Review,
    features: np.ndarray,
    rows: Sequence[Prediction],
    source: Callable[[int], Source],
    sorted_into: PathLike | None = None,
) -> None:
    def picture(row: int, caption: str = "") -> Picture:
        return Picture.of(source(row), model.preprocess, caption, rows[row].path)

    groups, examples = [], NearestExamples(model.parts)
    for described, members in zip(figures["groups"][:MOST_GROUPS], found.groups, strict=False):
        shown = _distinct_first(members, found.near_duplicates)[:MOST_IN_GROUP]
        last = members[~np.isin(members, shown)][::-1][:_LEAST_TYPICAL_SHOWN]
        label = model.classes.index(described["nearest_class"])
        known = examples.beside(features[shown].mean(axis=0), _KNOWN_SHOWN, label)
        groups.append(_Group(described, list(map(picture, shown)), list(map(picture, last)), known))
    highest = sorted(found.lone, key=lambda row: -(rows[row].score or 0))[:MOST_LONE]
    lone = Gallery(
        "Lone outliers",
        "Flagged, but like few other images here. Some are false alarms. High scores come first.",
        [[picture(row, f"nearest: {rows[row].best_guess}")] for row in highest],
        len(found.lone),
    )
    pictures = [
        one for group in groups for one in (*group.pictures, *group.least_typical, *group.known)
    ]
    pictures += [one for (one,) in lone.cases]
    rendering.write(
        path,
        "review.html",
        pictures,
        title="Review",
        figures=figures,
        groups=groups,
        lone=lone,
        sorted_into=sorted_into and Path(sorted_into).absolute(),
    )


def _distinct_first(rows: np.ndarray, near_duplicates: np.ndarray) -> np.ndarray:
    is_repeat = np.ones(len(rows), bool)
    is_repeat[np.unique(near_duplicates[rows], return_index=True)[1]] = False
    return rows[np.argsort(is_repeat, kind="stable")]
