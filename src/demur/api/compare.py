"""Whether a retrained model is better or worse."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from demur.analysis.compare import Answers, Cases, conclusion, measures
from demur.api.load import load
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import say, warn
from demur.base.progress import progress
from demur.base.text import listing
from demur.datasets.dataset import Dataset
from demur.datasets.labels import positions_among
from demur.datasets.resolve import Data, resolve
from demur.datasets.store import pixel_keys
from demur.datasets.streaming import decoded_batches
from demur.datasets.unlabelled import named_sets
from demur.features import near_duplicates
from demur.fitting.fingerprints import with_fingerprints
from demur.metrics.records import Figures, skipped_files
from demur.model.model import Model
from demur.model.seen import Traces
from demur.model.sources import reading_for, recalled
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

    Images that either model was trained on, and copies of them, are left out.

    Args:
        old, new: models, or their files; exported ones too. Their classes may differ.
        known: labelled DATA. Images of a class that neither model has count as unknown.
        unknown: DATA of other things, as for `evaluate`.

    Returns:
        The figures of `demur compare --json`.
    """
    old, new = (one if isinstance(one, Predictor) else load(one) for one in (old, new))
    # With one class each, it is the good part, whatever its folder was called.
    renamed = old.classes if len(old.classes) == len(new.classes) == 1 else new.classes
    is_added = positions_among(renamed, old.classes) < 0
    classes = [*old.classes, *np.array(renamed, dtype=object)[is_added]]
    record = recalled(new.state).record if isinstance(new, Model) else new.info()
    reading = reading_for(record, classes, data_keywords(options))
    known_set = resolve(known, reading, classes).labelled("test")
    sets = [known_set, *named_sets(unknown, reading).values()]
    paths = [dataset.path(row) for dataset in sets for row in range(len(dataset))]
    truth = np.full(len(paths), -1)
    truth[: len(known_set)] = known_set.labels_among(classes)

    errors: dict[int, str] = {}
    positions = positions_among(renamed, classes)
    runs = (
        _run(old, "old", sets, positions_among(old.classes, classes), truth, errors),
        _run(new, "new", sets, positions, truth, errors),
    )
    is_trained_on = runs[0].is_trained_on | runs[1].is_trained_on
    if trained_on := int(is_trained_on.sum()):
        if is_trained_on[truth >= 0].all():
            raise DemurError(
                "The models were trained on all the known images, or on copies of them. Give "
                "images that neither has seen."
            )
        say(f"Left out {trained_on:,} images that a model was trained on, or copies of them.")
    rows = np.setdiff1d(np.flatnonzero(~is_trained_on), list(errors))
    before, after = (Answers(*(column[rows] for column in run.answers)) for run in runs)
    if (truth := truth[rows]).max(initial=-1) < 0:
        raise DemurError(
            f"{known_set.name} has no readable image of the models' classes ({listing(classes)}). "
            "Classes match by name."
        )
    if errors:
        warn(f"Left out {len(errors):,} files that cannot be read.")

    shared = positions[~is_added]
    is_fresh = ~(runs[0].set_threshold | runs[1].set_threshold)[rows]
    copies = near_duplicates.search(runs[1].thumbnails[rows], truth + 1).sure_group
    group = near_duplicates.merged(copies, runs[1].keys[rows], _given_groups(sets)[rows])
    cases = Cases(truth, np.isin(truth, shared), is_fresh, group)
    found = measures(before, after, cases)
    outcome, verdict = conclusion(found)
    return Figures(
        verdict=verdict,
        outcome=outcome,
        images=len(rows),
        seen={"trained_on": trained_on, "set_threshold": int((~is_fresh).sum())},
        level=cases.level,
        figures=found,
        added_classes=classes[len(old.classes) :],
        dropped_classes=[name for index, name in enumerate(old.classes) if index not in shared],
        changed=_changed(before, after, truth, [paths[row] for row in rows], classes),
        skipped=skipped_files((paths[row], error) for row, error in errors.items()),
    )


class _Run(NamedTuple):
    """One model on all the images, with a row for the unreadable ones too."""

    answers: Answers
    keys: np.ndarray
    thumbnails: torch.Tensor
    is_trained_on: np.ndarray
    set_threshold: np.ndarray


def _run(
    model: Predictor,
    which: str,
    sets: list[Dataset],
    positions: np.ndarray,
    truth: np.ndarray,
    errors: dict[int, str],
) -> _Run:
    """`positions` number its classes as `truth` does. Unreadable images are added to `errors`."""
    total, decide = len(truth), model._decider()
    found = Answers(*(np.zeros(total, kind) for kind in (int, bool, bool, float)))
    start, read, traced, small = 0, list[int](), [], []
    with progress(f"The {which} model", total) as advance:
        for batch in decoded_batches(sets, model.preprocess, model._batch_size):
            errors |= {row: error for row, error in enumerate(batch.errors, start) if error}
            if rows := [row for row, error in enumerate(batch.errors, start) if not error]:
                verdicts = decide(batch.pixels)
                found.guess[rows], found.score[rows] = positions[verdicts.guess], verdicts.score
                found.answered[rows], found.unknown[rows] = verdicts.answered, verdicts.unknown
                read += rows
                traced.append(Traces.of_batch(pixel_keys(batch.pixels), batch.pixels))
                small.append(near_duplicates.thumbnails(batch.pixels))
            start += len(batch.paths)
            advance(len(batch.paths))
    if not read:
        raise DemurError(f"None of the images can be read: {next(iter(errors.values()), '')}.")
    traces, thumbnails = Traces.joined(traced), torch.zeros(total, *small[0].shape[1:])
    run = _Run(found, np.zeros(total, np.int64), thumbnails, *np.zeros((2, total), bool))
    run.keys[read], run.thumbnails[read] = traces.keys, torch.cat(small)
    if isinstance(model, Model):
        state = with_fingerprints(model.state)
        own = {position: label for label, position in enumerate(positions)}
        labels = np.array([own.get(position, -1) for position in truth[read]])
        run.is_trained_on[read] = state.fitted_on.recognises(traces, labels)
        run.set_threshold[read] = state.calibrated_on.recognises(traces, labels)
    else:
        say(f"The {which} model is an export, which cannot recognise its training images.")
    return run


def _given_groups(sets: list[Dataset]) -> np.ndarray:
    """A name for each image, shared by the rows of one group."""
    numbers = enumerate(dataset.group_numbers() for dataset in sets)
    return np.array([f"{place} {number}" for place, own in numbers for number in own])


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
