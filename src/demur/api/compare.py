"""Whether a retrained model is better or worse."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from demur.analysis.compare import Answers, conclusion, measures
from demur.api.load import load
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import warn
from demur.base.progress import progress
from demur.base.text import listing
from demur.datasets.dataset import Dataset
from demur.datasets.labels import positions_among
from demur.datasets.resolve import Data, DataOptions, resolve
from demur.datasets.store import pixel_keys
from demur.datasets.streaming import decoded_batches
from demur.datasets.unlabelled import named_sets
from demur.metrics.records import Figures, skipped_files
from demur.model.model import Model
from demur.runtime.predictor import Predictor


@listing_options
@sparing_the_host()
def compare(
    old: Predictor | PathLike,
    new: Predictor | PathLike,
    known: Data,
    unknown: Mapping[str, Data] | Sequence[Data] | Data = (),
    **options: Unpack[DataKwargs],
) -> Figures:
    """Run both models on the same images, and say what differs by more than chance.

    Args:
        old, new: models, or their files; exported ones too. Their classes may differ.
        known: labelled DATA. Images of a class that neither model has count as unknown.
        unknown: DATA of other things, as for `evaluate`.

    Returns:
        The figures of `demur compare --json`.
    """
    old, new = (one if isinstance(one, Predictor) else load(one) for one in (old, new))
    is_added = positions_among(new.classes, old.classes) < 0
    classes = [*old.classes, *np.array(new.classes, dtype=object)[is_added]]
    reading = DataOptions(**data_keywords(options))
    known_set = resolve(known, reading, classes).labelled("test")
    sets = [known_set, *named_sets(unknown, reading).values()]
    paths = [dataset.path(row) for dataset in sets for row in range(len(dataset))]
    truth = np.full(len(paths), -1)
    truth[: len(known_set)] = known_set.labels_among(classes)

    errors: dict[int, str] = {}
    before = _answers(old, "old", sets, classes, errors)
    after = _answers(new, "new", sets, classes, errors)
    rows = np.setdiff1d(np.arange(len(paths)), list(errors))
    before, after = (Answers(*(column[rows] for column in one)) for one in (before, after))
    if (truth := truth[rows]).max(initial=-1) < 0:
        raise DemurError(
            f"{known_set.name} has no readable image of the models' classes ({listing(classes)}). "
            "Classes match by name."
        )
    if errors:
        warn(f"Left out {len(errors):,} files that cannot be read.")

    shared = positions_among(new.classes, classes)[~is_added]
    found = measures(before, after, truth, np.isin(truth, shared))
    outcome, verdict = conclusion(found)
    return Figures(
        verdict=verdict,
        outcome=outcome,
        images=len(rows),
        figures=found,
        added_classes=classes[len(old.classes) :],
        dropped_classes=[name for index, name in enumerate(old.classes) if index not in shared],
        changed=_changed(before, after, truth, [paths[row] for row in rows], classes),
        skipped=skipped_files((paths[row], error) for row, error in errors.items()),
    )


def _answers(
    model: Predictor, which: str, sets: list[Dataset], classes: list[str], errors: dict[int, str]
) -> Answers:
    """A row for every image, unreadable ones too; those are added to `errors`."""
    total, decide = sum(map(len, sets)), model.decider()
    found = Answers(*(np.zeros(total, kind) for kind in (int, bool, bool, float)))
    positions, start, trained_on = positions_among(model.classes, classes), 0, 0
    with progress(f"The {which} model", total) as advance:
        for batch in decoded_batches(sets, model.preprocess, model.batch_size):
            errors |= {row: error for row, error in enumerate(batch.errors, start) if error}
            if rows := [row for row, error in enumerate(batch.errors, start) if not error]:
                verdicts = decide(batch.pixels)
                found.guess[rows], found.score[rows] = positions[verdicts.guess], verdicts.score
                found.answered[rows], found.unknown[rows] = verdicts.answered, verdicts.unknown
                if isinstance(model, Model):
                    keys = np.array(pixel_keys(batch.pixels))
                    trained_on += model.parts.was_fitted_on(keys).sum()
            start += len(batch.paths)
            advance(len(batch.paths))
    if trained_on:
        warn(f"The {which} model was trained on {trained_on} of these images, which flatters it.")
    return found


def _changed(
    old: Answers, new: Answers, truth: np.ndarray, paths: list[str], classes: list[str]
) -> list[dict[str, Any]]:
    """Those for the worse come first."""

    def said(one: Answers, row: int) -> str:
        if one.answered[row]:
            return classes[one.guess[row]]
        return "(unknown)" if one.unknown[row] else "(unsure)"

    def merit(one: Answers) -> np.ndarray:
        is_right = np.where(truth < 0, one.unknown, one.names(truth))
        return is_right.astype(int) - one.misnames(truth)

    gain = merit(new) - merit(old)
    return [
        {
            "path": paths[row],
            "truth": classes[truth[row]] if truth[row] >= 0 else None,
            "old": said(old, row),
            "new": said(new, row),
            "outcome": ("worse", "same", "better")[np.sign(gain[row]) + 1],
        }
        for row in np.argsort(gain, kind="stable")
        if said(old, row) != said(new, row)
    ]
