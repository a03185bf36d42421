"""A new threshold and temperature from known images, without training."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import say, warn
from demur.base.options import check_rate
from demur.base.text import listing
from demur.calibration.abstention import USUAL_CONFIDENCE
from demur.calibration.conformal import images_needed
from demur.calibration.temperature import fit_temperature
from demur.datasets.resolve import Data, DataOptions, resolve
from demur.datasets.store import DecodedImages, decode_all
from demur.fitting.features import Extractor
from demur.fitting.near_copies import with_copies_grouped
from demur.fitting.reference_set import held_out_of
from demur.fitting.risk_control import Promises
from demur.metrics.records import known_figures
from demur.model.heat import HeatMaps
from demur.model.model import Model, as_model
from demur.model.state import ModelState


@listing_options
@sparing_the_host()
def calibrate(
    model: Model | PathLike,
    data: Data,
    *,
    false_alarm: float | None = None,
    per_class: bool = False,
    confidence: float | None = None,
    max_error: float | None = None,
    coverage: float | None = None,
    **options: Unpack[DataKwargs],
) -> Model:
    """A new Model, calibrated on known images that the old one was not trained on.

    Args:
        model: a Model, or its file.
        data: DATA of known images; of a folder with train/ and val/, the latter. Without labels,
            they set the threshold alone.
        false_alarm: the new rate; by default the model's.
        per_class: give each predicted class its own threshold; the rate then holds among the
            images that get that answer.
        confidence: make the rate hold for this one set of images with this probability, rather
            than on average over such sets. It is also `max_error`'s, in place of 0.9.
        max_error, coverage: as for `train`; by default the model's.
    """
    model = as_model(model)
    state = model.parts
    promises = _promises(state, false_alarm, max_error, coverage, confidence)
    dataset = resolve(data, DataOptions(**data_keywords(options)), state.classes).read("val")
    rate, images = promises.false_alarm, _usable(decode_all(dataset, state.preprocess), state)
    is_labelled = images.dataset.labels is not None
    if len(images) < (needed := images_needed(rate, confidence)):
        raise DemurError(
            f"A false-alarm rate of {rate:g} needs at least {needed} calibration images, and "
            f"{images.dataset.name} has {len(images)} that can serve. Add images or raise the rate."
        )
    if is_labelled:
        promises.check(len(images))
    else:
        _check_without_labels(model, asks_for_promises=bool(max_error or coverage))

    extractor = Extractor.of(model)
    evidence, descriptions, distances = extractor.observed(state.detector, images, state.heat)
    calibration = evidence.less(state.rule.allowance).calibration(
        bool(per_class), confidence and float(confidence)
    )
    calibration.check(rate, state.classes)
    rule, record = (
        state.rule.changed(calibration=calibration, false_alarm=rate),
        _record(state, images),
    )
    if is_labelled:
        # The temperature moves neither scores nor classes, so the same images can set both.
        temperature = fit_temperature(evidence.logits, extractor.labels(images.labels))
        rule = rule.changed(temperature=temperature)
    verdicts = rule.decide(evidence)
    if is_labelled:
        is_pretrained = state.networks[0].spec.frozen and not state.is_one_class
        images = with_copies_grouped(images, descriptions if is_pretrained else None)
        rule = promises.added_to(rule, verdicts, images)
        figures = known_figures(verdicts, images.labels)
        record |= {"accuracy": figures["accuracy"], "ece": figures["ece"]}

    held_out = held_out_of(images, verdicts, lambda rows: descriptions[rows])
    changed = replace(state, rule=rule, approximate=False, record=record, held_out=held_out)
    if state.heat is not None and distances is not None:
        changed = replace(changed, heat=HeatMaps.scaled(state.heat.patches, distances, rate))
    calibrated = Model(changed)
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


def _check_without_labels(model: Model, asks_for_promises: bool) -> None:
    if asks_for_promises:
        raise DemurError("--max-error and --coverage need labelled images, and these have none.")
    say("The images have no labels, so they set the threshold alone. All must be known ones.")
    if {"unsure", "label_set"} & set(model.gives):
        warn("--max-error and --coverage stay as they were set, and may not hold on these images.")


def _usable(images: DecodedImages, state: ModelState) -> DecodedImages:
    origin = images.dataset.origin
    if images.dataset.labels is not None:
        if strangers := images.dataset.classes_not_among(state.classes):
            warn(f"Left out classes that the model lacks: {listing(strangers)}.")
        images = images.among(state.classes)
    was_fitted = state.was_fitted_on(images.keys)
    if was_fitted.any():
        warn(f"Left out {was_fitted.sum()} training images: they would set the threshold too low.")
    first_copies = np.unique(images.keys, return_index=True)[1]
    images = images.subset(np.intersect1d(first_copies, np.flatnonzero(~was_fitted)))
    return replace(images, dataset=replace(images.dataset, origin=origin))


def _record(state: ModelState, images: DecodedImages) -> dict[str, object]:
    counts, source = state.record["images"], images.dataset.origin or images.dataset.name
    return {
        **state.record,
        "images": {**counts, "calibrate": len(images), "held_out": counts["tune"] + len(images)},
        "calibrated_on": {"data": source, "images": len(images), "skipped": len(images.skipped)},
    }
