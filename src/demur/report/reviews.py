"""The page of `review`: each group beside the nearest known class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.analysis.review.unlabelled import Review
from demur.base.files import PathLike
from demur.calibration.splits import spread_sample
from demur.images.sources import Source
from demur.model.model import Model
from demur.report import rendering
from demur.report.cards import Gallery, NearestExamples, Picture
from demur.report.next_steps import Step
from demur.runtime.verdicts import Prediction, full_path

MOST_GROUPS, MOST_IN_GROUP, MOST_LONE = 20, 18, 48
_KNOWN_SHOWN = _LEAST_TYPICAL_SHOWN = 6
_SHIFTED_SHOWN = 24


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
    steps: Sequence[Step],
    sorted_into: PathLike | None = None,
) -> None:
    def picture(row: int, caption: str = "") -> Picture:
        return Picture.of(source(row), model.preprocess, caption, full_path(rows[row]))

    groups, examples = [], NearestExamples(model.state)
    for described, members in zip(figures["groups"][:MOST_GROUPS], found.groups, strict=False):
        shown = _distinct_first(members, found.near_duplicates)[:MOST_IN_GROUP]
        last = members[~np.isin(members, shown)][::-1][:_LEAST_TYPICAL_SHOWN]
        label = model.classes.index(described["nearest_class"])
        known = examples.beside(features[shown].mean(axis=0), _KNOWN_SHOWN, label)
        groups.append(_Group(described, list(map(picture, shown)), list(map(picture, last)), known))
    if found.shifted:
        title, others = "Shifted images", np.flatnonzero(found.is_flagged)
        explanation = "A sample of the flagged ones, each beside a known image of its best guess."
        sample = others[spread_sample(np.zeros(len(others), int), _SHIFTED_SHOWN)].tolist()
    else:
        title, others = "Lone outliers", found.lone
        explanation = (
            "Flagged, but like few other images here. Some are false alarms. High scores come "
            "first."
        )
        sample = sorted(map(int, others), key=lambda row: -(rows[row].score or 0))[:MOST_LONE]
    cases = [[picture(row, f"nearest: {rows[row].best_guess}")] for row in sample]
    if found.shifted:
        for case, row in zip(cases, sample, strict=True):
            case += examples.beside(
                features[row], 1, model.classes.index(str(rows[row].best_guess))
            )
    lone = Gallery(title, explanation, cases, len(others))
    pictures = [
        one for group in groups for one in (*group.pictures, *group.least_typical, *group.known)
    ]
    pictures += [one for case in cases for one in case]
    rendering.write(
        path,
        "review.html",
        pictures,
        title="Review",
        figures=figures,
        groups=groups,
        lone=lone,
        steps=steps,
        sorted_into=sorted_into and Path(sorted_into).absolute(),
    )


def _distinct_first(rows: np.ndarray, near_duplicates: np.ndarray) -> np.ndarray:
    is_repeat = np.ones(len(rows), bool)
    is_repeat[np.unique(near_duplicates[rows], return_index=True)[1]] = False
    return rows[np.argsort(is_repeat, kind="stable")]
