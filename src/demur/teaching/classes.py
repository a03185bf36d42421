"""Fitting a frozen model again, on the features that it kept and those of a lesson."""

import time
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.base.options import TrainOptions
from demur.base.text import listing
from demur.calibration import splits
from demur.calibration.splits import CrossFitSplit
from demur.datasets.store import DecodedImages
from demur.fitting.detectors import (
    FittedDetector,
    corrupted_count,
    fit_detectors,
    fit_network_heads,
)
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.kept_features import Vectors, judged, sample_rows, table_of, without_pixels
from demur.fitting.near_copies import grouped_by_looks
from demur.fitting.reference_set import held_out_of
from demur.fitting.risk_control import Promises
from demur.fitting.score_learning import LearntScore, learn_score
from demur.fitting.strategy import FitResult
from demur.model.rule import Evidence
from demur.model.seen import OUTLIER
from demur.model.state import ModelState
from demur.model.training_features import FITTED, UNLABELLED, TrainingFeatures
from demur.networks.network import Network
from demur.scores.readouts import Readouts
from demur.teaching.examples import examples_after
from demur.teaching.lesson import Lesson
from demur.teaching.threshold import calibrated_as, calibrating_rows

_OUTDATED = ("calibrated_on", "latest_days")  # of the record: measured on the model as it was


def taught_classes(lesson: Lesson, extractor: Extractor) -> ModelState:
    """`extractor` is the old model's. The steps are those of `FrozenStrategy`."""
    state, vectors, started = lesson.state, Vectors(lesson.state), time.monotonic()
    if len(lesson.classes) < 2:
        left = f"only {listing(list(lesson.classes))}" if lesson.classes else "no class"
        raise DemurError(
            f"That would leave {left}, and this model needs two. Teach another class with it, or "
            "run `demur train --one-class` on the good images."
        )
    assert state.training_features is not None
    room = vectors.room_for(state.training_features.vectors)
    table = TrainingFeatures.joined(
        [lesson.left_of(state.training_features), *_new_rows(lesson, extractor, vectors, room)]
    )
    networks = [
        cast(Network, one).variant(one.spec.readout, len(lesson.classes)) for one in state.networks
    ]
    kept, options = vectors.extractor(table, networks), options_now(state)
    images = without_pixels(table, lesson.classes)
    known, outliers = (
        images.subset(np.flatnonzero(rows))
        for rows in (table.labels != OUTLIER, table.labels == OUTLIER)
    )
    if options.near_copies:
        known = grouped_by_looks(known, kept.looks(known))
    else:
        known = splits.with_few_groups_parted(known, known.keys)[0]
    fit = known.subset(np.flatnonzero(table.is_fitted[known.rows]))
    device = networks[0].mean.device
    inputs = TrainingInputs(
        options, device, state.preprocess, fit, None, outliers or None, None, started
    )
    learnt = _learnt_again(state, kept, inputs)
    score = state.score if learnt is None else learnt.spec
    split = CrossFitSplit(fit)
    (fitted,) = fit_detectors(kept, [score], state.views, split, options, inputs.outliers).values()
    _put_places_back(state.detector.readouts, fitted.rule.detector.readouts)

    held, evidence = _calibration_set(table, known, kept, fitted, state)
    rule = calibrated_as(state, fitted.rule, evidence, held, table.rows(held.rows))
    rule = _promises(state).added_to(rule, rule.decide(evidence), held)
    out_of_fold = rule.decide(fitted.held_out)
    after = judged(table, fit.rows, out_of_fold)
    record = state.record | ({} if learnt is None else learnt.forecast(out_of_fold))
    result = FitResult(inputs, kept, split, replace(fitted, rule=rule), record)
    if not (table.roles == UNLABELLED).any() and not table.is_fitted[held.rows].all():
        fitted = replace(fitted, rule=rule, held_out=evidence)
        result = replace(result, split=CrossFitSplit(fit, held), fitted=fitted)
    result.warn_of_rare_classes()
    units = -1 - np.arange(len(table))
    units[known.rows] = splits.units(known)
    return replace(
        state,
        networks=networks,
        classes=lesson.classes,
        rule=rule,
        approximate=bool(table.is_fitted[held.rows].any()),
        record=record_after(lesson, result.record(), table, after, len(held)),
        held_out=held_out_of(held, rule.decide(evidence), lambda rows: result.describe(held, rows)),
        examples=examples_after(
            lesson, lambda images: extractor.descriptions(state.detector, images)
        ),
        training_features=after.bounded(room, units),
        **lesson.seen(),
    )


def options_now(state: ModelState) -> TrainOptions:
    """`calibrate` may have changed the rate."""
    return replace(state.options, false_alarm=state.false_alarm)


def record_after(
    lesson: Lesson,
    record: dict[str, Any],
    before: TrainingFeatures,
    after: TrainingFeatures,
    calibrating: int,
) -> dict[str, Any]:
    old, held_out = lesson.state.record, int((after.roles != FITTED).sum())
    counts = {"calibrate": calibrating, "held_out": held_out, "skipped": lesson.skipped}
    return {
        **{name: one for name, one in record.items() if name not in _OUTDATED},
        "images": {**record["images"], "fit": int(after.is_fitted.sum()), **counts},
        "data": None,
        "near_copies": old["near_copies"],
        "options": old["options"],
        "taught": lesson.record(before, after),
    }


def _new_rows(
    lesson: Lesson, extractor: Extractor, vectors: Vectors, room: int
) -> list[TrainingFeatures]:
    tables = []
    for images in filter(None, (lesson.known, lesson.outliers)):
        is_known = images is lesson.known
        labels = images.labels if is_known else np.full(len(images), OUTLIER)
        if len(rows := sample_rows(images, labels, room)) < len(images):
            say(f"A spread {len(rows):,} of the {len(images):,} images are taught.")
        images = images.subset(rows)
        is_corrupted = images.keys.argsort().argsort() < corrupted_count(len(images)) * is_known
        found = vectors.of(extractor, images, is_corrupted)
        tables.append(table_of(images, labels[rows], found, number=lesson.number))
    return tables


def _learnt_again(
    state: ModelState, extractor: Extractor, inputs: TrainingInputs
) -> LearntScore | None:
    """None for a named score, which reads the networks' heads: those are fitted instead."""
    images, options, readouts = inputs.images, inputs.options, state.detector.readouts
    if readouts is None:
        fit_network_heads(extractor, images)
        return None
    return learn_score(
        extractor.remembered(images, readouts.needs),
        extractor.labels(images.labels),
        splits.folds(images, options.folds, options.seed),
        state.detector.spec.readouts,
        may_drop_backbones=False,
    )


def _put_places_back(old: Readouts | None, new: Readouts | None) -> None:
    """The kept vectors were averaged at these, so later images must be too."""
    if old is not None and new is not None:
        for before, after in zip(old.each, new.each, strict=True):
            if hasattr(before, "places"):
                after.register_buffer("places", before.places.clone())


def _calibration_set(
    table: TrainingFeatures,
    known: DecodedImages,
    extractor: Extractor,
    fitted: FittedDetector,
    state: ModelState,
) -> tuple[DecodedImages, Evidence]:
    """Each image is scored by a model that was fitted without it."""
    is_fitted, evidence = table.is_fitted[known.rows], fitted.held_out
    if not is_fitted.all():
        others = known.subset(np.flatnonzero(~is_fitted))
        further = extractor.evidence({"": fitted.rule.detector}, others)[""]
        back = np.argsort(~is_fitted, kind="stable").argsort()
        evidence = Evidence(*(torch.cat(two)[back] for two in zip(evidence, further, strict=True)))
    rows = np.flatnonzero(calibrating_rows(table, state)[known.rows])
    return known.subset(rows), evidence.rows(rows)


def _promises(state: ModelState) -> Promises:
    bound, sets = state.rule.error_bound, state.rule.label_sets
    promises = Promises(
        state.false_alarm, bound.max_error if bound else None, sets.coverage if sets else None
    )
    return replace(promises, confidence=bound.confidence) if bound else promises
