"""Fitting further scores to a finished model's networks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from demur.base.errors import DemurError
from demur.base.progress import warn
from demur.calibration.conformal import images_needed
from demur.data import splits
from demur.data.sources import Data, open_labelled, open_validation
from demur.data.splits import Split
from demur.data.store import Store, decode_all
from demur.model.parts import Parts
from demur.scores.registry import make_detector, usable_scores
from demur.workflows.cross_fitting import CrossFit, needs_of
from demur.workflows.extracting import Extractor
from demur.workflows.scoring import Scorer, fit_on_split


def names_for(parts: Parts, asked: str | Sequence[str] | None) -> list[str]:
    listed = [asked] if isinstance(asked, str) else asked or []
    names = [name.strip() for entry in listed for name in entry.split(",")]
    if "all" in names:
        names = [*usable_scores(parts.setup, parts.networks), *(n for n in names if n != "all")]
    for name in names:
        make_detector(name, parts.setup, parts.networks)
    return list(dict.fromkeys(names))


def training_images(parts: Parts, data: Data, data_root: str | None) -> tuple[Store, Store | None]:
    """The images and any val/ images of `data`, or else of the DATA that the model recorded."""
    options = parts.record.get("options", {})
    recorded, by_folder = data is None, options.get("folds") == "group"
    data = parts.record.get("data") if recorded else data
    if data is None:
        raise DemurError("The model was trained on images in memory; give them again as fit.")
    try:
        dataset = open_labelled(data, "train", data_root or options.get("data_root"), by_folder)
    except DemurError as error:
        if recorded:
            raise DemurError(f"The model's training data has moved; give --fit. {error}") from error
        raise
    images = decode_all(dataset, parts.preprocess).among(parts.classes)
    if not len(images):
        raise DemurError(f"{dataset.name} has none of the model's classes.")
    held = open_validation(data, by_folder)
    return images, None if held is None else decode_all(held, parts.preprocess).among(parts.classes)


def split_as_trained(parts: Parts, images: Store, validation: Store | None, rate: float) -> Split:
    """Images that the network trained on must not calibrate, whatever order they now come in."""
    options, needed = parts.record.get("options", {}), images_needed(rate)
    seed, was_fitted = options.get("seed", 0), parts.was_fitted_on(images.keys)
    if validation is not None:
        return splits.split_held_out(images, validation, needed, seed)
    if was_fitted.any() and (~was_fitted).sum() >= needed + 2:
        fit, held = (images.subset(np.flatnonzero(mask)) for mask in (was_fitted, ~was_fitted))
        return splits.split_held_out(fit, held, needed, seed)
    if was_fitted.any():
        warn(
            "Some scores are calibrated on images that the model was fitted on, so their "
            "`caught` is too high. Their AUROC is sound."
        )
    return splits.hold_out(images, needed, options.get("folds", "random"), seed)


def fit_scores(
    parts: Parts,
    extractor: Extractor,
    names: Sequence[str],
    known: tuple[Store, Store | None],
    rate: float,
) -> dict[str, Scorer]:
    images, _ = known
    makers = {name: partial(make_detector, name, parts.setup) for name in names}
    scorers = {}
    crossed = {name: make for name, make in makers.items() if make().can_cross_fit}
    if parts.networks[0].spec.frozen and crossed:
        options = parts.record.get("options", {})
        cross_fit = CrossFit(
            extractor.all(images, needs_of(crossed), "Extracting features"),
            extractor.labels(images.labels),
            splits.folds(images, options.get("folds", "random"), options.get("seed", 0)),
            len(parts.classes),
            crossed,
            parts.networks[0].linear_head(),
        )
        scorers = {name: cross_fit.calibrate(name, rate)[0] for name in crossed}
    if rest := {name: make() for name, make in makers.items() if name not in scorers}:
        fitted = fit_on_split(extractor, rest, split_as_trained(parts, *known, rate), rate)
        scorers |= {name: scorer for name, (scorer, _) in fitted.items()}
    return {name: scorers[name] for name in names}
