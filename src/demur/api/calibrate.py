"""A new threshold and temperature from known images, without training."""

from dataclasses import replace

import numpy as np

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.options import check_rate
from demur.base.text import listing, reading_as
from demur.calibration.conformal import images_needed
from demur.calibration.temperature import fit_temperature
from demur.data.sources import Data, open_labelled
from demur.data.store import DecodedImages, decode_all
from demur.fitting.features import Extractor
from demur.metrics.records import known_figures
from demur.model.model import Model, load
from demur.model.rule import DecisionRule
from demur.model.state import ModelState


@sparing_the_host()
def calibrate(
    model: Model | PathLike,
    data: Data,
    *,
    false_alarm: float | None = None,
    per_class: bool = False,
    confidence: float | None = None,
    data_root: str | None = None,
    encoding: str | None = None,
) -> Model:
    """A new Model, calibrated on labelled images that the old one was not trained on.

    Args:
        model: a Model, or its file.
        data: labelled DATA; of a folder with train/ and val/, the latter.
        false_alarm: the new rate; by default the model's.
        per_class: give each predicted class its own threshold; the rate then holds among the
            images that get that answer.
        confidence: make the rate hold for this one set of images with this probability, rather
            than on average over such sets.
        data_root: where benchmark sets lie.
        encoding: of tables, if not detected.
    """
    model = model if isinstance(model, Model) else load(model)
    state = model.parts
    rate = state.false_alarm if false_alarm is None else false_alarm
    check_rate("The false-alarm rate", rate)
    if confidence is not None:
        check_rate("confidence", confidence)
    with reading_as(encoding):
        dataset = open_labelled(data, "val", data_root, classes=state.classes)
    images = _usable(decode_all(dataset, state.preprocess), state)
    if len(images) < (needed := images_needed(rate, confidence)):
        raise DemurError(
            f"A false-alarm rate of {rate:g} needs at least {needed} calibration images, and "
            f"{dataset.name} has {len(images)} that can serve. Add images or raise the rate."
        )
    extractor = Extractor.of(model)
    evidence = extractor.evidence({"": state.detector}, images)[""]
    calibration = evidence.less(state.rule.allowance).calibration(per_class, confidence)
    calibration.check(rate, state.classes)
    # The temperature moves neither scores nor classes, so the same images can set both.
    temperature = fit_temperature(evidence.logits, extractor.labels(images.labels))
    rule = DecisionRule(state.detector, temperature, calibration, rate, state.rule.allowance)
    figures = known_figures(rule.decide(evidence), images.labels)
    source = dataset.origin or dataset.name
    record = {
        **state.record,
        "images": {**state.record["images"], "calibrate": len(images)},
        "accuracy": figures["accuracy"],
        "ece": figures["ece"],
        "calibrated_on": {"data": source, "images": len(images), "skipped": len(images.skipped)},
    }
    record["images"]["held_out"] = record["images"]["tune"] + len(images)
    calibrated = Model(replace(state, rule=rule, approximate=False, record=record))
    calibrated.bf16 = model.bf16
    return calibrated


def _usable(images: DecodedImages, state: ModelState) -> DecodedImages:
    if strangers := images.dataset.classes_not_among(state.classes):
        warn(f"Left out classes that the model lacks: {listing(strangers)}.")
    images = images.among(state.classes)
    was_fitted = state.was_fitted_on(images.keys)
    if was_fitted.any():
        warn(f"Left out {was_fitted.sum()} training images: they would set the threshold too low.")
    first_copies = np.unique(images.keys, return_index=True)[1]
    return images.subset(np.intersect1d(first_copies, np.flatnonzero(~was_fitted)))
