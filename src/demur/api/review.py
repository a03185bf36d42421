"""What is new among unlabelled images."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from demur.analysis.recalibration import how_to_learn
from demur.analysis.review import drift
from demur.analysis.review.pool import Images
from demur.analysis.review.unlabelled import Review, review_unlabelled
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import warn
from demur.base.outputs import check_outputs
from demur.base.text import counted, listing
from demur.datasets.clips import expected_images, frame_by_frame
from demur.datasets.dataset import Dataset
from demur.datasets.labels import LONE, UNSURE
from demur.datasets.options import DataOptions
from demur.datasets.resolve import Data
from demur.datasets.unlabelled import prediction_inputs
from demur.images.decode import Cutter
from demur.images.sources import Source
from demur.metrics.records import Figures, skipped_files
from demur.model.model import Model, as_model
from demur.model.state import ModelState
from demur.report import copies
from demur.report.next_steps import next_steps
from demur.report.reviews import write_review
from demur.runtime.predictor import predicted_images
from demur.runtime.verdicts import Prediction, full_path


@listing_options
@sparing_the_host()
def review(
    model: Model | PathLike,
    inputs: Data,
    *,
    sort: PathLike | None = None,
    report: PathLike | None = None,
    false_alarm: float | None = None,
    cache: bool = False,
    model_file: PathLike | None = None,
    **options: Unpack[DataKwargs],
) -> Figures:
    """Say whether the images differ from the known ones, and group what is new into kinds.

    Args:
        model: a Model, or its file.
        inputs: anything that `Model.predict` takes. Labels are ignored.
        sort: a new folder, to get copies of the images in a folder for each class and group.
        report: where to write an HTML page of the groups.
        false_alarm: in place of the model's rate.
        cache: keep a frozen backbone's features on disk, and take them from there.
        model_file: where `model` is a Model, its file, for the commands that the report offers.

    Returns:
        The figures of `demur review --json`.
    """
    given, model = model_file or model, as_model(model)
    if (known := model.state.held_out) is None:
        raise DemurError(
            "This model keeps no features of known images to compare with. Run `demur calibrate` "
            "on some known images, and review with the model that it writes."
        )
    check_outputs(report=report, folder=sort)
    if sort is not None:
        copies.check_unused(sort)
    reading = DataOptions(**data_keywords(options))
    datasets = list(prediction_inputs(inputs, reading, model.preprocess.version))
    unlabelled = _Unlabelled.read(model, datasets, reading.every, false_alarm, cache)
    rate = float(false_alarm or model.false_alarm)
    found = review_unlabelled(
        unlabelled.images, np.array([row.unknown for row in unlabelled.rows]), known, rate
    )
    figures = _figures(found, unlabelled, model, rate)
    if sort is not None:
        _sort(Path(sort), model, unlabelled, found, [group["name"] for group in figures["groups"]])
    if report is not None:
        steps = next_steps(model.state, given, inputs, sort, shifted=bool(found.shifted))
        write_review(
            report,
            model,
            figures,
            found,
            unlabelled.images.features,
            unlabelled.rows,
            unlabelled.source,
            steps,
            sorted_into=sort,
        )
    return figures


@dataclass(frozen=True, eq=False)
class _Unlabelled:
    """The readable images. Their pixels are not kept, only where to find them."""

    rows: list[Prediction]
    images: Images
    places: list[tuple[Dataset, int]]
    skipped: list[tuple[str, str]]

    @classmethod
    def read(
        cls,
        model: Model,
        datasets: list[Dataset],
        every: int,
        false_alarm: float | None,
        cache: bool,
    ) -> "_Unlabelled":
        sets, again = itertools.tee(frame_by_frame(datasets, every))
        explain, expected = model._explainer(false_alarm, cache), expected_images(datasets, every)
        answers = predicted_images(model, sets, explain, expected=expected)
        everywhere = ((dataset, index) for dataset in again for index in range(len(dataset)))
        rows, features, guesses, places, skipped = [], [], [], [], []
        for (row, _, columns), place in zip(answers, everywhere, strict=True):
            if row.error is not None:
                skipped.append((full_path(row), row.error))
                continue
            rows.append(row)
            features.append(columns["features"])
            guesses.append(columns["probabilities"].argmax())
            places.append(place)
        first = " The first is {}: {}.".format(*skipped[0]) if skipped else ""
        if not rows:
            raise DemurError(f"There is no image to review that can be read.{first}")
        if skipped:
            warn(f"Left out {counted(len(skipped), 'image')} that cannot be read.{first}")
        scores = np.array([row.score for row in rows])
        return cls(rows, Images(np.stack(features), scores, np.array(guesses)), places, skipped)

    def source(self, row: int) -> Source:
        dataset, index = self.places[row]
        return dataset.source(index)

    def paths(self, rows: np.ndarray) -> list[str]:
        return [full_path(self.rows[row]) for row in rows]

    def highest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.images.scores[rows], kind="stable")]


def _figures(found: Review, unlabelled: _Unlabelled, model: Model, rate: float) -> Figures:
    classes = model.classes
    taken = {name.casefold() for name in classes}
    names = (name for number in itertools.count(1) if (name := f"new-{number}") not in taken)
    groups: list[dict[str, Any]] = [
        {
            "name": next(names),
            "paths": unlabelled.paths(rows),
            "nearest_class": classes[np.bincount(unlabelled.images.guesses[rows]).argmax()],
            "distinct": len(np.unique(found.near_duplicates[rows])),
        }
        for rows in found.groups
    ]
    shifted = [classes[label] for label in found.shifted]
    return Figures(
        verdict=_verdict(found),
        advice=_advice(shifted, model.state),
        images=len(unlabelled.rows),
        changed=found.changed,
        p_value=found.p_value,
        level=drift.LEVEL,
        false_alarm=rate,
        flagged=unlabelled.paths(np.flatnonzero(found.is_flagged)),
        expected=found.expected,
        groups=groups,
        lone=unlabelled.paths(unlabelled.highest_first(found.lone)),
        moved_classes=shifted,
        skipped=skipped_files(unlabelled.skipped),
    )


def _verdict(found: Review) -> str:
    opening = "Something has changed." if found.changed else "No sign of change."
    test = f"The test gives p = {found.p_value:.3f}"
    if found.p_value <= drift.LEVEL and not found.changed:
        opening = "No change that matters."
        test += ", but the difference is as small as other shots of the known classes make"
    else:
        test += f"; it calls at most {drift.LEVEL:.0%} of unchanged sets changed"
    return (
        f"{opening} {found.is_flagged.sum():,} of {len(found.is_flagged):,} images are flagged, "
        f"where chance would flag about {found.expected:,.0f}. {test}."
    )


def _advice(shifted: list[str], state: ModelState) -> list[str]:
    if not shifted:
        return []
    cause = "a change of camera, light or season"
    if state.is_one_class:
        cause = f"Unless most are faulty, that is {cause}."
    else:
        cause = f"That looks like {cause}, not like new kinds, and names may be wrong more often."
    return [
        f"The images of {listing(shifted)} have shifted as a whole. {cause} Label some of them, "
        f"{how_to_learn(state)}, and review again: new kinds cannot be told apart until then."
    ]


def _sort(
    folder: Path, model: Model, unlabelled: _Unlabelled, found: Review, groups: list[str]
) -> None:
    names, classes = [*model.classes, *groups, LONE, UNSURE], len(model.classes)
    choice = np.where(
        [bool(row.unsure) for row in unlabelled.rows], len(names) - 1, unlabelled.images.guesses
    )
    choice[found.is_flagged] = len(names) - 2
    for number, rows in enumerate(found.groups):
        choice[rows] = classes + number
    folders, cut = copies.folder_names(names), Cutter(model.preprocess)
    with copies.filling(folder) as scratch:
        for index, row in enumerate(unlabelled.rows):
            target = scratch / folders[choice[index]]
            copies.copy_image(unlabelled.source(index), row.path, cut, target)
