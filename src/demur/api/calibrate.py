"""A new threshold and temperature from known images, without training."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from demur.analysis.recalibration import caught_after, has_collapsed, how_to_learn
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import say, warn
from demur.base.options import check_rate
from demur.base.text import listing
from demur.calibration.abstention import USUAL_CONFIDENCE
from demur.calibration.conformal import images_needed
from demur.calibration.splits import counted_rows, independent_rows, units
from demur.calibration.temperature import fit_temperature
from demur.datasets.resolve import Data, resolve
from demur.datasets.store import DecodedImages, decode_all
from demur.features.near_duplicates import merged
from demur.fitting.features import Extractor, Observed
from demur.fitting.fingerprints import with_fingerprints
from demur.fitting.near_copies import grouped, groups_in
from demur.fitting.reference_set import held_out_of
from demur.fitting.risk_control import Promises
from demur.fitting.strays import name_strays, past_either_fence
from demur.fitting.threshold import calibration_on, too_few
from demur.metrics.records import known_figures
from demur.model.heat import HeatMaps
from demur.model.model import Model, as_model
from demur.model.rule import DecisionRule, Evidence
from demur.model.seen import SeenImages, Traces
from demur.model.sources import reading_for, recalled
from demur.model.state import ModelState
from demur.teaching.held_out import with_calibration_images


@listing_options
@sparing_the_host()
def calibrate(
    model: Model | PathLike,
    data: Data,
    *,
    false_alarm: float | None = None,
    per_class: bool | None = None,
    confidence: float | None = None,
    max_error: float | None = None,
    coverage: float | None = None,
    accept_accuracy: bool = False,
    **options: Unpack[DataKwargs],
) -> Model:
    """A new Model, calibrated on known images that the old one was not trained on.

    Training images and copies of them are left out, as are defects among good images, and near
    copies count once. If labels show that accuracy has collapsed, it stops: a threshold would hide
    that, and `teach` mends it.

    Args:
        model: a Model, or its file.
        data: DATA of known images; of a folder with train/ and val/, the latter. Without labels,
            they set the threshold alone.
        false_alarm: the new rate; by default the model's.
        per_class: give each predicted class its own threshold; the rate then holds among the
            images that get that answer. By default as the model has it.
        confidence: make the rate hold for this one set of images with this probability, rather
            than on average over such sets. It is also `max_error`'s, in place of 0.9. By default
            the model's; 0 goes back to the average.
        max_error, coverage: as for `train`; by default the model's.
        accept_accuracy: go on even if accuracy has collapsed.
    """
    model = as_model(model)
    state = with_fingerprints(recalled(model.state))
    per_class = state.calibration.per_class if per_class is None else per_class
    confidence = state.calibration.confidence if confidence is None else confidence or None
    promises = _promises(state, false_alarm, max_error, coverage, confidence)
    reading = reading_for(state.record, state.classes, data_keywords(options))
    dataset = resolve(data, reading, state.classes).read("val")
    images, traces, trained_on = _unseen(decode_all(dataset, state.preprocess), state)
    rate, is_labelled = promises.false_alarm, images.dataset.labels is not None
    _check_enough(len(images), images, promises, confidence, trained_on)

    extractor = Extractor.of(model)
    observed = extractor.observed(state.detector, images, state.heat)
    images = _grouped(images, traces, observed, state)
    # A promise for this very set of images needs its highest scores.
    if state.is_one_class and state.heat and confidence is None:
        good = _rows_without_strays(images, observed)
        images, traces, observed = images.subset(good), traces.rows(good), observed.rows(good)
    evidence, descriptions, distances = observed
    guesses = _guesses(observed)
    rows = counted_rows(images) if confidence is None else independent_rows(images)
    _check_enough(len(rows), images, promises, confidence, trained_on)
    if len(rows) < len(images):
        say(f"Near copies and groups count once, so {len(images):,} images count as {len(rows):,}.")
    groups = len(independent_rows(images))
    if images.dataset.are_frames().any() and groups < images_needed(rate):
        warn(
            f"The frames of a video are alike, and these come from only {groups}. "
            "The rate holds for recordings like them; on another it may be higher."
        )
    if is_labelled and not accept_accuracy:
        _check_accuracy(state, (guesses == images.labels)[counted_rows(images)])
    if not is_labelled:
        say("The images have no labels, so they set the threshold alone. All must be known ones.")

    kind = bool(per_class), confidence and float(confidence)
    calibration = calibration_on(evidence.less(state.rule.class_offsets), images, rate, *kind)
    calibration.check(rate, state.classes)
    rule = state.rule.changed(calibration=calibration, false_alarm=rate)
    cost = _cost(state, rule, evidence, is_labelled)
    record = _record(state, dataset.origin or dataset.name, images, trained_on, cost)
    if is_labelled:
        # The temperature moves neither scores nor classes, so the same images can set both.
        temperature = fit_temperature(evidence.logits, extractor.labels(images.labels))
        rule = rule.changed(temperature=temperature)
    verdicts = rule.decide(evidence)
    if is_labelled:
        rule = promises.added_to(rule, verdicts, images)
        figures = known_figures(verdicts, images.labels)
        record |= {"accuracy": figures["accuracy"], "ece": figures["ece"]}
        record["too_few"] = too_few(images, rate)
        present = set(images.labels.tolist())
        if absent := [name for label, name in enumerate(state.classes) if label not in present]:
            warn(f"No image is of {listing(absent)}, so no promise covers images of such a class.")

    changed = replace(
        state,
        rule=rule,
        approximate=False,
        record=record,
        calibrated_on=SeenImages.from_traces(traces, images.labels if is_labelled else guesses),
        is_private=state.examples is None or not state.examples.pictures,
        held_out=held_out_of(images, verdicts, lambda some: descriptions[some]),
    )
    if state.heat is not None and distances is not None:
        heat = HeatMaps.scaled(state.heat.patches, distances, units(images), rate)
        changed = replace(changed, heat=heat)
    calibrated = Model(with_calibration_images(changed, extractor, images, guesses))
    calibrated.bf16 = model.bf16
    return calibrated


def _promises(
    state: ModelState,
    false_alarm: float | None,
    max_error: float | None,
    coverage: float | None,
    confidence: float | None,
) -> Promises:
    asked = {"max_error": max_error, "coverage": coverage, "confidence": confidence}
    for name, value in {"The false-alarm rate": false_alarm, **asked}.items():
        if value is not None:
            check_rate(name, value)
    if state.is_one_class and (max_error or coverage):
        raise DemurError("--max-error and --coverage are for models of several classes.")
    bound, sets = state.rule.error_bound, state.rule.label_sets
    return Promises(
        float(false_alarm or state.false_alarm),
        float(max_error) if max_error else (bound.max_error if bound else None),
        float(coverage) if coverage else (sets.coverage if sets else None),
        float(confidence or (bound.confidence if bound else USUAL_CONFIDENCE)),
    )


def _unseen(images: DecodedImages, state: ModelState) -> tuple[DecodedImages, Traces, int]:
    """The images that can serve, their traces, and how many were left out as training images."""
    if images.dataset.labels is not None:
        if others := images.dataset.classes_not_among(state.classes):
            warn(f"Left out classes that the model lacks: {listing(others)}.")
        images = images.among(state.classes)
    traces = Traces.of(images)
    is_seen = state.fitted_on.recognises(traces, images.dataset.labels)
    if is_seen.any():
        say(f"Left out {is_seen.sum():,} training images, or copies of them.")
    rows = np.flatnonzero(~is_seen)
    return images.subset(rows), traces.rows(rows), int(is_seen.sum())


def _guesses(observed: Observed) -> np.ndarray:
    return observed.evidence.logits.argmax(dim=1).cpu().numpy()


def _grouped(
    images: DecodedImages, traces: Traces, observed: Observed, state: ModelState
) -> DecodedImages:
    group = state.fitted_on.copies_among(traces)
    if state.options.near_copies:
        is_pretrained = state.networks[0].spec.frozen and not state.is_one_class
        features = observed.descriptions if is_pretrained else None
        group = merged(group, groups_in(images, _guesses(observed), features))
    return grouped(images, group, group)


def _rows_without_strays(images: DecodedImages, observed: Observed) -> np.ndarray:
    scores = observed.evidence.scores.cpu().numpy()
    is_stray = past_either_fence(scores, units(images), observed.descriptions)
    if is_stray.any():
        name_strays(images.subset(np.flatnonzero(is_stray)))
    return np.flatnonzero(~is_stray)


def _check_enough(
    count: int, images: DecodedImages, promises: Promises, confidence: float | None, trained_on: int
) -> None:
    if count < (needed := images_needed(promises.false_alarm, confidence)):
        why = f" {trained_on:,} more are training images, or copies of them." if trained_on else ""
        if count < len(images):
            why += f" Its {len(images):,} images are near copies, or share groups."
        raise DemurError(
            f"A false-alarm rate of {promises.false_alarm:g} needs at least {needed} distinct "
            f"calibration images, and {images.dataset.name} has {count} that can serve.{why} "
            "Add images or raise the rate."
        )
    if promises.needs and images.dataset.labels is None:
        raise DemurError(
            "--max-error and --coverage need labelled images, and these have none. A model that "
            "has either must set it again with its threshold."
        )
    promises.check(count)


def _check_accuracy(state: ModelState, is_right: np.ndarray) -> None:
    before = state.record.get("accuracy")
    if before is not None and has_collapsed(before, len(state.calibration.scores), is_right):
        raise DemurError(
            f"The model names {is_right.mean():.0%} of these images rightly, against {before:.0%} "
            "before. A new threshold corrects no name, and would let more wrong ones through. "
            f"To mend that, {how_to_learn(state)}. To calibrate all the same, add "
            "--accept-accuracy."
        )


def _cost(
    state: ModelState, rule: DecisionRule, evidence: Evidence, is_labelled: bool
) -> dict[str, float]:
    """What the new threshold gives up. Without a forecast, for a kind that was half caught."""
    forecast = state.record.get("expected_caught")
    before = 0.5 if forecast is None else forecast
    after = caught_after(before, state.rule, rule)
    flagged = float(state.rule.decide(evidence).unknown.mean())
    kind = "a new kind like the known classes" if forecast is not None else "a half-caught new kind"
    is_shift = flagged > 2 * max(state.false_alarm, rule.false_alarm) and after < before
    label = "" if is_labelled else "label them and "
    (warn if is_shift else say)(
        f"The old threshold calls {flagged:.0%} of these images unknown. The new one will catch "
        f"about {after:.0%} of {kind}, where the old one caught {before:.0%}."
        + is_shift
        * f" It corrects no name. To keep the catch, {label}{how_to_learn(state)}."
    )
    return {"flagged_before": flagged, "caught_before": before, "caught_after": after}


def _record(
    state: ModelState, source: str, images: DecodedImages, trained_on: int, cost: dict[str, float]
) -> dict[str, Any]:
    has_forecast = state.record.get("expected_caught") is not None
    counts = state.record["images"]
    return {
        **state.record,
        **({"expected_caught": cost["caught_after"]} if has_forecast else {}),
        "images": {**counts, "calibrate": len(images), "held_out": counts["tune"] + len(images)},
        "calibrated_on": {
            "data": source,
            "images": len(images),
            "skipped": len(images.skipped),
            "trained_on": trained_on,
            "labelled": images.dataset.labels is not None,
            **cost,
        },
    }
