"""A new threshold and temperature from known images, without training."""

from dataclasses import replace

import numpy as np

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.options import check_rate
from demur.base.progress import warn
from demur.base.text import listing
from demur.calibration.conformal import Calibration, images_needed
from demur.calibration.temperature import fit_temperature
from demur.data.sources import Data, open_labelled
from demur.data.store import Store, decode_all
from demur.metrics.records import known_figures
from demur.model.model import Model, load
from demur.model.parts import Parts
from demur.workflows.extracting import Extractor
from demur.workflows.scoring import Scorer, score_one


def calibrate(
    model: Model | PathLike,
    data: Data,
    *,
    false_alarm: float | None = None,
    per_class: bool = False,
    confidence: float | None = None,
    data_root: str | None = None,
) -> Model:
    """A new Model, calibrated on labelled images that the old one was not trained on.

    `per_class` gives each predicted class its own threshold. With `confidence`, the rate holds
    for this one set of images with that probability, rather than on average over such sets.
    """
    model = model if isinstance(model, Model) else load(model)
    parts = model.parts
    rate = parts.false_alarm if false_alarm is None else false_alarm
    check_rate("The false-alarm rate", rate)
    if confidence is not None:
        check_rate("confidence", confidence)
    dataset = open_labelled(data, "val", data_root)
    store = _usable(decode_all(dataset, parts.preprocess), parts)
    if len(store) < (needed := images_needed(rate, confidence)):
        raise DemurError(
            f"A false-alarm rate of {rate:g} needs at least {needed} calibration images, and "
            f"{dataset.name} has {len(store)} that can serve. Add images or raise the rate."
        )
    extractor = Extractor.of(model)
    scored = score_one(extractor, parts.detector, store)
    calibration = Calibration(
        scored.scores, scored.guesses, len(parts.classes), per_class, confidence
    )
    calibration.check(rate, parts.classes)
    # The temperature moves neither scores nor classes, so the same images can set both.
    temperature = fit_temperature(scored.logits, extractor.labels(store.labels))
    scorer = Scorer(parts.detector, temperature, calibration, rate)
    figures = known_figures(scorer.judge(scored, store.labels))
    source = dataset.origin or dataset.name
    record = {
        **parts.record,
        "images": {**parts.record["images"], "calibrate": len(store)},
        "accuracy": figures["accuracy"],
        "ece": figures["ece"],
        "calibrated_on": {"data": source, "images": len(store), "skipped": len(store.skipped)},
    }
    record["images"]["held_out"] = record["images"]["tune"] + len(store)
    changes = {"temperature": temperature, "calibration": calibration, "false_alarm": rate}
    calibrated = Model(replace(parts, **changes, approximate=False, record=record))  # type: ignore[arg-type]
    calibrated.bf16 = model.bf16
    return calibrated


def _usable(store: Store, parts: Parts) -> Store:
    if strangers := [name for name in store.dataset.classes if name not in parts.classes]:
        warn(f"Left out classes that the model lacks: {listing(strangers)}.")
    store = store.among(parts.classes)
    was_fitted = parts.was_fitted_on(store.keys)
    if was_fitted.any():
        warn(f"Left out {was_fitted.sum()} training images: they would set the threshold too low.")
    first_copies = np.unique(store.keys, return_index=True)[1]
    return store.subset(np.intersect1d(first_copies, np.flatnonzero(~was_fitted)))
