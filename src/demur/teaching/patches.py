"""Teaching a patch bank: that of a one-class model, or that of a model's heat maps."""

import time
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import counted, listing
from demur.datasets.store import DecodedImages
from demur.fitting.features import FeatureMemory
from demur.fitting.kept_features import judged, table_of
from demur.fitting.near_copies import grouped, groups_in
from demur.fitting.one_class import MOST_FOR_HEAT, evidence_of, most_images
from demur.fitting.parts import by_part, parts_of
from demur.fitting.patch_bank import PatchBank, PatchCache, Scored, shares_of
from demur.fitting.patch_votes import TAUGHT
from demur.fitting.strays import find_strays, name_strays
from demur.model.heat import HeatMaps
from demur.model.reference import HeldOut
from demur.model.seen import short_keys
from demur.model.state import ModelState
from demur.model.training_features import TrainingFeatures
from demur.networks.network import Network
from demur.scores.ensemble import Ensemble
from demur.scores.patches import PatchDistance
from demur.teaching.classes import record_after
from demur.teaching.examples import examples_after
from demur.teaching.lesson import Lesson
from demur.teaching.threshold import calibrated_as, calibrating_rows


class _Refilled(NamedTuple):
    table: TrainingFeatures
    distances: Tensor  # of its rows, each without its own patches
    rows: np.ndarray  # those that set the threshold
    parts: np.ndarray  # of those
    heat: HeatMaps
    added: DecodedImages | None
    lesson: Lesson  # without its strays


def taught_heat_maps(lesson: Lesson) -> dict[str, Any]:
    """The new `heat` and `training_patches` of a model of several classes."""
    refilled = _refilled(lesson, MOST_FOR_HEAT)
    return {"heat": refilled.heat, "training_patches": refilled.table}


def taught_one_class(lesson: Lesson) -> ModelState:
    state, started = lesson.state, time.monotonic()
    _check(lesson)
    most = most_images(state.false_alarm, state.networks[0].spec.size)
    table, distances, rows, parts, heat, added, lesson = _refilled(lesson, most)
    evidence = evidence_of(heat.patches, distances)
    held = by_part(table.rows(rows), parts, lesson.classes, state.false_alarm)
    rule = state.rule.changed(detector=Ensemble(state.detector.spec, [heat.patches], state.views))
    rule = calibrated_as(state, rule, evidence.rows(rows), held, table.rows(rows))
    verdicts, described = rule.decide(evidence), table.vectors["description"]
    after = judged(table, np.arange(len(table)), verdicts)
    record = {**state.record, "seconds": round(time.monotonic() - started, 1)}
    row_of = {key: row for row, key in enumerate(table.keys)}

    def describe(images: DecodedImages) -> Tensor:
        return torch.from_numpy(described[[row_of[key] for key in short_keys(images.keys)]])

    return replace(
        state,
        rule=rule,
        approximate=bool(table.is_fitted[rows].any()),
        record=record_after(lesson, record, table, after, len(rows)),
        held_out=HeldOut(
            *(one[rows] for one in (described, verdicts.score, verdicts.guess, table.groups))
        ),
        examples=examples_after(replace(lesson, known=added), describe),
        heat=heat,
        training_patches=after,
        **lesson.seen(),
    )


def _check(lesson: Lesson) -> None:
    state, outliers = lesson.state, len(lesson.outliers or ())
    if others := [name for name in lesson.classes if name not in state.classes]:
        raise DemurError(
            f"This model learns from good images alone, not from {listing(others)}. Give the "
            f"folder that holds the good ones, or label them '{state.classes[0]}'. To tell classes "
            "apart, run `demur train`."
        )
    if not lesson.classes:
        raise DemurError("That would leave the model without a good image.")
    why = "A one-class model refuses all that is unlike its good images, and cannot learn more from"
    if outliers and not (lesson.known or lesson.relabelled):
        raise DemurError(
            f"{why} outliers; it only drops those that it held as good, and it held none of these. "
            "To catch more, raise the false-alarm rate, or train with the faults as a class."
        )
    if outliers > lesson.relabelled:
        warn(f"{why} {counted(outliers - lesson.relabelled, 'outlier')} that it did not hold.")


def _refilled(lesson: Lesson, most: int) -> _Refilled:
    state, old, added = lesson.state, lesson.state.training_patches, lesson.known
    assert state.heat is not None and old is not None
    old = lesson.left_of(old)
    if added:
        if state.options.near_copies:
            added = grouped(added, *[groups_in(added, added.labels)] * 2)
        new = table_of(added, added.labels, {}, number=lesson.number)
        both = TrainingFeatures.joined([replace(old, vectors={}), new])
        sample = both.rows(both.is_fitted).bounded(most).keys
        old = old.rows(np.isin(old.keys, sample) | ~old.is_fitted)
        added = added.subset(np.flatnonzero(np.isin(new.keys, sample))) or None
    if not (added or old.is_fitted.any()):
        raise DemurError("None of the images in the model's patch bank would be left.")

    memory = FeatureMemory(PatchCache(cast(Network, state.networks[0]), state.options.cache))
    bank, table, scored = _joined(lesson, memory, old, added)
    is_correction = (bank.detector.votes[int(old.is_fitted.sum()) :] == TAUGHT).any()
    if added and scored and state.options.one_class and not is_correction:
        is_stray = find_strays(bank, table, state.heat.usual, scored.descriptions)
        if is_stray.any():
            name_strays(added.subset(np.flatnonzero(is_stray)))
            lesson = lesson.without(added.keys[is_stray])
            added = added.subset(np.flatnonzero(~is_stray))
            bank, table, scored = _joined(lesson, memory, old, added)
    earlier = bank.score_kept(table, len(old), state.heat.usual, bank.detector.votes)
    every = torch.cat([earlier, scored.distances]) if scored else earlier
    rows = calibrating_rows(table, state).nonzero()[0]
    parts = parts_of(table.rows(rows))
    heat = HeatMaps.scaled(bank.detector, every[rows], parts, state.false_alarm)
    return _Refilled(table, every, rows, parts, heat, added, lesson)


def _joined(
    lesson: Lesson, memory: FeatureMemory, old: TrainingFeatures, added: DecodedImages | None
) -> tuple[PatchBank, TrainingFeatures, Scored | None]:
    """A bank and a table of the `old` images and then the `added`, and how those score."""
    state, before = lesson.state, lesson.state.training_patches
    assert state.heat is not None and before is not None
    shares = state.heat.patches.plain_bank().unflatten(0, (int(before.is_fitted.sum()), -1))
    share_of = dict(zip(before.keys[before.is_fitted], shares, strict=True))
    held = replace(old, vectors={}).rows(old.is_fitted)
    kept = [share_of[key] for key in held.keys]
    if added:
        new = table_of(added, added.labels, {}, number=lesson.number)
        held = TrainingFeatures.joined([held, new])
        kept += shares_of(memory, added, len(held))
    empty = PatchDistance(state.views, **state.heat.patches.settings)
    bank = PatchBank.filled(memory, kept, held, empty, state.options.near_copies)
    if not added:
        return bank, old, None
    scored = bank.score(added)
    new = table_of(added, added.labels, scored.vectors(), number=lesson.number)
    return bank, TrainingFeatures.joined([old, new]), scored
