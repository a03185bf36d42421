"""What a model file and an exported file both do: from any input to rows."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
from PIL import Image

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.keywords import DataKwargs, data_keywords
from demur.base.progress import progress
from demur.datasets.dataset import Dataset
from demur.datasets.options import DataOptions
from demur.datasets.resolve import Data
from demur.datasets.streaming import Batch, decoded_batches
from demur.datasets.unlabelled import prediction_inputs
from demur.images.decode import Preprocess, Source
from demur.runtime import heat
from demur.runtime.verdicts import Prediction, Verdicts, predictions

Decide = Callable[[np.ndarray], Verdicts[np.ndarray]]  # from uint8 (N, height, width, 3)


class PredictedImage(NamedTuple):
    """A Prediction, with what a picture of it needs."""

    row: Prediction
    source: Source | None = None  # None if it could not be read
    columns: Mapping[str, Any] = {}  # its row of each column of the Verdicts

    @property
    def heat_map(self) -> np.ndarray | None:
        """A value for each patch."""
        return self.columns.get("heat_map")


class Predictor(ABC):
    """Wherever a method takes `inputs`, these are paths, PIL images, arrays, tensors, encoded
    bytes or any DATA: one, or a list of them. Arrays are HW, HWC or CHW, or a batch of those.

    Members that start with an underscore are for the rest of demur, and no part of its interface.
    """

    @property
    @abstractmethod
    def classes(self) -> list[str]:
        """The names, in the order of `predict_proba`'s columns."""

    @property
    @abstractmethod
    def false_alarm(self) -> float:
        """The share of known images that may be called unknown."""

    @property
    @abstractmethod
    def preprocess(self) -> Preprocess:
        """Turns any one image into the model's input, uint8 (height, width, 3)."""

    @property
    @abstractmethod
    def _batch_size(self) -> int:
        """How many images it takes at once on its device."""

    @property
    @abstractmethod
    def _gives(self) -> tuple[str, ...]:
        """Which it has of `unsure`, `label_set` and `heat_map`."""

    @property
    @abstractmethod
    def _most_false_alarms(self) -> float:
        """A bound on the true rate, allowing for the luck of the calibration images."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """What `demur info --json` writes."""

    @abstractmethod
    def _decider(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        """A function from decoded pixels to Verdicts of arrays."""

    def _explainer(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        """As `_decider`, with the columns `features` and `reason` where it can give them."""
        return self._decider(false_alarm, cache, heat_maps)

    def predict(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        *,
        top: int | None = None,
        cache: bool = False,
        **options: Unpack[DataKwargs],
    ) -> list[Prediction]:
        """One Prediction for each image, in order; an unreadable one gets its `error`.

        `false_alarm` replaces the model's rate. `top` lists that many of the likeliest classes.
        With `cache`, a frozen backbone's features are kept on disk and taken from there.
        `options` say how to read DATA, as in `train`.
        """
        return list(self._rows([_opened(inputs, options)], false_alarm, top, cache))

    def stream(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        *,
        top: int | None = None,
        cache: bool = False,
        **options: Unpack[DataKwargs],
    ) -> Iterator[Prediction]:
        """As `predict`, holding only a few batches at a time.

        A source with no length, such as a camera's generator, may wait for any time, so each of
        its items is answered before the next is asked for. An item may be a batch or a folder.
        """
        datasets = _opened(inputs, options)
        runs = [datasets] if isinstance(inputs, Sized) else ([one] for one in datasets)
        return self._rows(runs, false_alarm, top, cache)

    def predict_proba(self, inputs: Data) -> np.ndarray:
        """Calibrated probabilities, (images, classes), of unknown images too."""
        decide = self._decider()
        return self._stacked(inputs, lambda pixels: decide(pixels).probabilities)

    def heat_maps(self, inputs: Data) -> list[np.ndarray]:
        """For each image, float32 of its upright (height, width). 0 is an ordinary place, and
        above 1 is higher than any place in all but the false-alarm share of known images.
        Outside the model's region it is 0."""
        maps = []
        for image in predicted_images(self, _opened(inputs, {}), self._decider(heat_maps=True)):
            if image.source is None or image.heat_map is None:
                raise UnreadableImageError(f"Cannot read {image.row.path}: {image.row.error}.")
            maps.append(heat.enlarged(image.heat_map, self.preprocess.whole(image.source)))
        return maps

    def _rows(
        self,
        runs: Iterable[Iterable[Dataset]],
        false_alarm: float | None,
        top: int | None,
        cache: bool,
    ) -> Iterator[Prediction]:
        """Images share a batch only within a run."""
        if top is not None and not (isinstance(top, numbers.Integral) and top >= 1):
            raise DemurError(f"top must be a whole number of at least 1, not {top!r}.")
        decide = self._decider(false_alarm, cache)
        for datasets in runs:
            yield from (image.row for image in predicted_images(self, datasets, decide, top))

    def _check_heat_maps(self, are_wanted: bool) -> None:
        if are_wanted and "heat_map" not in self._gives:
            raise DemurError("This model has no heat maps. Train with --heat-maps or --one-class.")

    def _stacked(self, inputs: Data, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A row for each image. An unreadable one is an error, since it would shift the rest."""
        rows = []
        for batch in decoded_batches(_opened(inputs, {}), self.preprocess, self._batch_size):
            for path, error in zip(batch.paths, batch.errors, strict=True):
                if error:
                    raise UnreadableImageError(f"Cannot read {path}: {error}.")
            rows.append(compute(batch.pixels))
        if not rows:
            rows = [compute(np.zeros((1, *self.preprocess.shape), np.uint8))[:0]]
        return np.concatenate(rows)


def predicted_images(
    model: Predictor,
    datasets: Iterable[Dataset],
    decide: Decide,
    top: int | None = None,
    show_progress: bool = False,
) -> Iterator[PredictedImage]:
    shown: Any = nullcontext(lambda count: None)
    if show_progress:
        datasets = list(datasets)
        shown = progress("Predicting", sum(map(len, datasets)))
    with shown as advance:
        for batch in decoded_batches(datasets, model.preprocess, model._batch_size):
            yield from predicted_batch(model, batch, decide, top)
            advance(len(batch.paths))


def predicted_batch(
    model: Predictor, batch: Batch, decide: Decide, top: int | None = None
) -> list[PredictedImage]:
    readable = [index for index, error in enumerate(batch.errors) if not error]
    found = {}
    if readable:
        verdicts = decide(batch.pixels)
        rows = predictions([batch.paths[i] for i in readable], verdicts, model.classes, top)
        for place, index in enumerate(readable):
            columns = {name: column[place] for name, column in verdicts.columns().items()}
            source = batch.sources[place] if batch.sources else None
            found[index] = PredictedImage(rows[place], source, columns)
    return [
        PredictedImage(unreadable_row(model, path, error, top)) if error else found[index]
        for index, (path, error) in enumerate(zip(batch.paths, batch.errors, strict=True))
    ]


def unreadable_row(model: Predictor, path: str, error: str, top: int | None = None) -> Prediction:
    """It has the same columns as the model's other rows."""
    return Prediction(path, error=error, _blank=model._gives + ("top",) * (top is not None))


def _opened(inputs: Data, options: DataKwargs) -> Iterator[Dataset]:
    """A camera may refill one array, and `ImageSequence` moves one image from frame to frame, so
    what a source with no length yields is copied before it is asked for more."""

    def kept(source: Any) -> Any:
        is_frame = isinstance(source, Image.Image) and getattr(source, "is_animated", False)
        return source.copy() if is_frame or isinstance(source, np.ndarray) else source

    for dataset in prediction_inputs(inputs, DataOptions(**data_keywords(options))):
        is_lent = not (isinstance(inputs, Sized) or dataset.origin)
        yield replace(dataset, items=list(map(kept, dataset.items))) if is_lent else dataset
