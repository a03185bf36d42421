"""What is new in a pile of unlabelled images."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from demur.analysis.review import drift
from demur.analysis.review.pool import Images
from demur.analysis.review.unlabelled import PileReview, review_pile
from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.text import listing, reading_as
from demur.datasets.dataset import Dataset
from demur.datasets.labels import LONE, UNSURE
from demur.datasets.sources import Data, open_inputs
from demur.images.decode import Source
from demur.metrics.records import Figures, skipped_files
from demur.model.model import Model, as_model
from demur.report import copies
from demur.report.reviews import write_review
from demur.runtime.verdicts import Prediction


@sparing_the_host()
def review(
    model: Model | PathLike,
    inputs: Data,
    *,
    sort: PathLike | None = None,
    report: PathLike | None = None,
    false_alarm: float | None = None,
    cache: bool = False,
    data_root: str | None = None,
    encoding: str | None = None,
) -> Figures:
    """Say whether the images differ from the known ones, and group what is new into kinds.

    Args:
        model: a Model, or its file.
        inputs: anything that `Model.predict` takes. Labels are ignored.
        sort: a new folder, to get copies of the images in a folder for each class and group.
        report: where to write an HTML page of the groups.
        false_alarm: in place of the model's rate.
        cache: keep a frozen backbone's features on disk, and take them from there.
        data_root: where benchmark sets lie.
        encoding: of tables, if not detected.

    Returns:
        The figures of `demur review --json`.
    """
    model = as_model(model)
    if (known := model.parts.held_out) is None:
        raise DemurError(
            "This model keeps no features of known images to compare with. Run `demur calibrate` "
            "on some known images, and review with the model that it writes."
        )
    check_writable(report)
    if sort is not None:
        copies.check_unused(sort)
    with reading_as(encoding):
        pile = _Pile.read(model, list(open_inputs(inputs, data_root)), false_alarm, cache)
    rate = float(false_alarm or model.false_alarm)
    found = review_pile(pile.images, np.array([row.unknown for row in pile.rows]), known, rate)
    figures = _figures(found, pile, model.classes, rate)
    if sort is not None:
        _sort(Path(sort), model, pile, found, [group["name"] for group in figures["groups"]])
    if report is not None:
        write_review(report, model, figures, found, pile.images.features, pile.rows, pile.source)
    return figures


@dataclass(frozen=True, eq=False)
class _Pile:
    """The readable images. Their pixels are not kept, only where to find them."""

    rows: list[Prediction]
    images: Images
    places: list[tuple[Dataset, int]]
    skipped: list[tuple[str, str]]

    @classmethod
    def read(
        cls, model: Model, datasets: list[Dataset], false_alarm: float | None, cache: bool
    ) -> "_Pile":
        answers = model.answers(datasets, model.explainer(false_alarm, cache), show_progress=True)
        everywhere = ((dataset, index) for dataset in datasets for index in range(len(dataset)))
        rows, features, guesses, places, skipped = [], [], [], [], []
        for (row, _, columns), place in zip(answers, everywhere, strict=True):
            if row.error is not None:
                skipped.append((row.path, row.error))
                continue
            rows.append(row)
            features.append(columns["features"])
            guesses.append(columns["probabilities"].argmax())
            places.append(place)
        first = " The first is {}: {}.".format(*skipped[0]) if skipped else ""
        if not rows:
            raise DemurError(f"There is no image to review that can be read.{first}")
        if skipped:
            warn(f"Left out {len(skipped):,} files that cannot be read.{first}")
        scores = np.array([row.score for row in rows])
        return cls(rows, Images(np.stack(features), scores, np.array(guesses)), places, skipped)

    def source(self, row: int) -> Source:
        dataset, index = self.places[row]
        return dataset.source(index)

    def paths(self, rows: np.ndarray) -> list[str]:
        return [self.rows[row].path for row in rows]

    def strangest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.images.scores[rows], kind="stable")]


def _figures(found: PileReview, pile: _Pile, classes: list[str], rate: float) -> Figures:
    taken = {name.casefold() for name in classes}
    names = (name for number in itertools.count(1) if (name := f"new-{number}") not in taken)
    groups: list[dict[str, Any]] = [
        {
            "name": next(names),
            "paths": pile.paths(rows),
            "nearest_class": classes[np.bincount(pile.images.guesses[rows]).argmax()],
            "distinct": len(np.unique(found.burst_of[rows])),
        }
        for rows in found.groups
    ]
    moved = [classes[label] for label in found.moved]
    return Figures(
        verdict=_verdict(found),
        advice=_advice(moved),
        images=len(pile.rows),
        changed=found.changed,
        p_value=found.p_value,
        level=drift.LEVEL,
        false_alarm=rate,
        flagged=pile.paths(np.flatnonzero(found.is_flagged)),
        expected=found.expected,
        groups=groups,
        lone=pile.paths(pile.strangest_first(found.lone)),
        moved_classes=moved,
        skipped=skipped_files(pile.skipped),
    )


def _verdict(found: PileReview) -> str:
    opening = "Something has changed." if found.changed else "No sign of change."
    return (
        f"{opening} {found.is_flagged.sum():,} of {len(found.is_flagged):,} images are flagged, "
        f"where chance would flag about {found.expected:,.0f}. The test gives p = "
        f"{found.p_value:.3f}; it calls {drift.LEVEL:.0%} of unchanged piles changed."
    )


def _advice(moved: list[str]) -> list[str]:
    if not moved:
        return []
    return [
        f"Nearly all the images of {listing(moved)} have moved. That looks like a change of camera "
        "or light, not like a new kind. If so, run `demur calibrate` on known images taken so."
    ]


def _sort(folder: Path, model: Model, pile: _Pile, found: PileReview, groups: list[str]) -> None:
    names, classes = [*model.classes, *groups, LONE, UNSURE], len(model.classes)
    choice = np.where([bool(row.unsure) for row in pile.rows], len(names) - 1, pile.images.guesses)
    choice[found.is_flagged] = len(names) - 2
    for number, rows in enumerate(found.groups):
        choice[rows] = classes + number
    folders = copies.folder_names(names)
    for index, row in enumerate(pile.rows):
        target = folder / folders[choice[index]]
        copies.copy_image(pile.source(index), row.path, model.preprocess, target)
