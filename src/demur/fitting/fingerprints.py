"""Fingerprints for a model that knows its training images by their hashes alone."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import quiet, say
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages, decode_all
from demur.model.seen import SeenImages
from demur.model.sources import training_set
from demur.model.state import ModelState


def with_fingerprints(state: ModelState) -> ModelState:
    """From the training data where that is still there, or else from the model's own pictures."""
    keys = state.fitted_on.keys
    if len(state.fitted_on.fingerprints):
        return state
    with quiet(warnings_too=True):
        found = [images for images in (_fitted_images(state), _pictures(state)) if images]
    if (images := max(found, key=len, default=None)) is not None:
        state = replace(state, fitted_on=replace(SeenImages.of(images), keys=keys))
    if (missing := len(keys) - len(images or ())) > 0:
        say(f"This model recognises {missing:,} of its training images only as exact copies.")
    return state


def _fitted_images(state: ModelState) -> DecodedImages | None:
    with suppress(DemurError):
        images = decode_all(training_set(state), state.preprocess).among(state.classes)
        return images.subset(np.flatnonzero(state.was_fitted_on(images.keys)))
    return None


def _pictures(state: ModelState) -> DecodedImages | None:
    if state.examples is None or not state.examples.pictures:
        return None
    pictures, labels = state.examples.pictures, state.examples.labels
    return decode_all(Dataset.of("pictures", pictures, labels, state.classes), state.preprocess)
