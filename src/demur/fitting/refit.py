"""Fitting further scores to a finished model's networks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import quiet, say, warn
from demur.calibration import splits
from demur.calibration.conformal import images_needed
from demur.calibration.splits import CrossFitSplit, Split
from demur.datasets.resolve import Data, DataOptions
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.unlabelled import every_image
from demur.fitting.detectors import FittedDetector, fit_detectors, fit_network_heads
from demur.fitting.features import Extractor
from demur.fitting.inputs import open_known
from demur.fitting.near_copies import grouped_by_looks
from demur.model.rule import DecisionRule
from demur.model.seen import SeenImages, Traces, short_keys
from demur.model.sources import recalled, training_data
from demur.model.state import ModelState
from demur.scores.corrections import CORRUPTION, OUTLIERS
from demur.scores.registry import make_detector, usable_scores


def names_for(state: ModelState, asked: str | Sequence[str] | None) -> list[str]:
    listed = [asked] if isinstance(asked, str) else asked or []
    names = [name.strip() for entry in listed for name in entry.split(",")]
    if "all" in names and state.is_one_class:
        names = [state.score if name == "all" else name for name in names]
    if "all" in names:
        names = [*usable_scores(state.views, state.networks), *(n for n in names if n != "all")]
    for name in names:
        if name != state.score:
            make_detector(name, state.views, state.networks)
    if state.is_one_class and set(names) - {state.score}:
        raise DemurError("A one-class model has no other score than its own.")
    return list(dict.fromkeys(names))


def training_images(
    state: ModelState, data: Data, data_root: str | None
) -> tuple[DecodedImages, DecodedImages | None]:
    """The images and any val/ images of `data`, or else of the DATA that the model recorded."""
    state = recalled(state)
    options = replace(state.options, data_root=data_root or state.options.data_root)
    try:
        source = training_data(state) if data is None else data
        dataset, held = open_known(source, options, state.classes)
    except DemurError as error:
        if data is None:
            raise DemurError(f"The training data cannot be found; give --fit. {error}") from error
        raise
    images = decode_all(dataset, state.preprocess).among(state.classes)
    if not len(images):
        raise DemurError(f"{dataset.name} has none of the model's classes.")
    return images, None if held is None else decode_all(held, state.preprocess).among(state.classes)


def without_tested(
    state: ModelState, images: DecodedImages, tested: Sequence[DecodedImages]
) -> DecodedImages:
    """The data may have grown since training, even by the images that a score is tested on."""
    seen = np.concatenate([state.fitted_on.keys, state.calibrated_on.keys])
    new = np.flatnonzero(~np.isin(short_keys(images.keys), seen))
    if not len(new):
        return images
    traces = Traces.of(*tested)
    among = SeenImages.from_traces(traces, np.zeros(len(traces.keys), int))
    leaked = new[among.recognises(Traces.of(images.subset(new)), None)]
    kept = images.subset(np.setdiff1d(np.arange(len(images)), leaked))
    if len(np.unique(kept.labels)) < len(np.unique(images.labels)):
        raise DemurError("The scores would be fitted on the test images. Give --fit other images.")
    if len(leaked):
        say(f"The scores are fitted without {len(leaked):,} images that they are tested on.")
    return kept


def training_outliers(state: ModelState) -> DecodedImages | None:
    """Those that a frozen model's own score learnt to refuse, so that others can too."""
    if not state.detector.spec.has(OUTLIERS):
        return None
    options = recalled(state).options
    with suppress(DemurError), quiet(warnings_too=True):
        found = every_image(options.outliers or "", DataOptions.of(options), "train")
        images = decode_all(found, state.preprocess)
        if (was_fitted := state.was_fitted_on(images.keys)).any():
            return images.subset(np.flatnonzero(was_fitted))
    warn("The model's outliers cannot be found, so only its own score has learnt from them.")
    return None


def split_as_trained(
    state: ModelState, images: DecodedImages, validation: DecodedImages | None, rate: float
) -> Split:
    """Images that the network trained on must not calibrate, whatever order they now come in."""
    options, needed = state.options, images_needed(rate)
    seed, was_fitted = options.seed, state.was_fitted_on(images.keys)
    if validation is not None:
        return splits.split_held_out(images, validation, needed, seed)
    if was_fitted.any() and (~was_fitted).sum() >= needed + 2:
        fit, held = (images.subset(np.flatnonzero(mask)) for mask in (was_fitted, ~was_fitted))
        return splits.split_held_out(fit, held, needed, seed)
    return splits.hold_out(images, needed, options.folds, seed)


def _grouped_as_trained(
    state: ModelState, extractor: Extractor, images: DecodedImages
) -> DecodedImages:
    if not state.record.get("near_copies"):
        return images
    return grouped_by_looks(images, extractor.looks(images))


def fit_scores(
    state: ModelState,
    extractor: Extractor,
    names: Sequence[str],
    known: tuple[DecodedImages, DecodedImages | None],
    rate: float,
) -> dict[str, DecisionRule]:
    images, validation = known
    options = replace(state.options, false_alarm=rate, wear=state.detector.spec.has(CORRUPTION))
    if state.detector.readouts is not None:  # they name the class, so no head was fitted
        fit_network_heads(extractor, images)
    fitted: dict[str, FittedDetector] = {}
    if crossed := _cross_fitted(state, names):
        together = _grouped_as_trained(state, extractor, images)
        outliers = training_outliers(state)
        split: Split = CrossFitSplit(together)
        fitted |= fit_detectors(extractor, crossed, state.views, split, options, outliers)
    if rest := [name for name in names if name not in fitted]:
        split = split_as_trained(state, images, validation, rate)
        fitted |= fit_detectors(extractor, rest, state.views, split, options)
    return {name: fitted[name].rule for name in names}


def calibrated_on_seen(
    state: ModelState,
    names: Sequence[str],
    known: tuple[DecodedImages, DecodedImages | None],
    rate: float,
) -> list[str]:
    """The scores whose threshold `fit_scores` can set only on images that the head has seen."""
    rest = [name for name in names if name not in _cross_fitted(state, names)]
    if rest and state.was_fitted_on(split_as_trained(state, *known, rate).calibrate.keys).any():
        return rest
    return []


def _cross_fitted(state: ModelState, names: Sequence[str]) -> list[str]:
    if not state.networks[0].spec.frozen:
        return []
    return [name for name in names if make_detector(name, state.views).can_cross_fit]
