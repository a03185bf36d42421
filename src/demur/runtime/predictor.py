"""What a model file and an exported file both do: from any input to rows."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.keywords import DataKwargs, data_keywords
from demur.base.progress import progress
from demur.datasets.clips import frame_by_frame
from demur.datasets.dataset import Dataset
from demur.datasets.options import DataOptions
from demur.datasets.resolve import Data
from demur.datasets.streaming import Batch, decoded_batches
from demur.datasets.unlabelled import prediction_inputs
from demur.images.decode import Preprocess
from demur.images.sources import Crop, NamedBytes, Part, Source, part_of, whole_of
from demur.runtime import heat
from demur.runtime.arrivals import as_they_arrive
from demur.runtime.verdicts import Prediction, Verdicts, full_path, predictions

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
        Each frame of a video is an image, and so is each box.

        `false_alarm` replaces the model's rate. `top` lists that many of the likeliest classes.
        With `cache`, a frozen backbone's features are kept on disk and taken from there.
        `options` say how to read DATA, as in `train`.
        """
        return list(self._rows([self._images(inputs, options)], false_alarm, top, cache))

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

        A source with no length, such as a camera's generator, may wait for any time. It runs on a
        thread of its own, and what it has yielded is answered without waiting for more. An item
        may be a batch or a folder.
        """
        reading = DataOptions(**data_keywords(options))
        datasets = self._datasets(inputs, reading)
        runs = as_they_arrive(datasets, self._batch_size) if _is_live(inputs) else [datasets]
        images = (frame_by_frame(run, reading.every) for run in runs)
        return self._rows(images, false_alarm, top, cache)

    def predict_proba(self, inputs: Data) -> np.ndarray:
        """Calibrated probabilities, (images, classes), of unknown images too."""
        decide = self._decider()
        return self._stacked(inputs, lambda pixels: decide(pixels).probabilities)

    def heat_maps(self, inputs: Data) -> list[np.ndarray]:
        """For each image, float32 of its upright (height, width). 0 is an ordinary place, and
        above 1 is higher than any place in all but the false-alarm share of known images.
        Outside the model's region it is 0."""
        maps = []
        for image in predicted_images(
            self, self._images(inputs, {}), self._decider(heat_maps=True)
        ):
            if image.source is None or image.heat_map is None:
                raise UnreadableImageError(
                    f"Cannot read {full_path(image.row)}: {image.row.error}."
                )
            maps.append(heat.enlarged(image.heat_map, self.preprocess.whole(image.source)))
        return maps

    def _images(self, inputs: Data, options: DataKwargs) -> Iterator[Dataset]:
        reading = DataOptions(**data_keywords(options))
        return frame_by_frame(self._datasets(inputs, reading), reading.every)

    def _datasets(self, inputs: Data, reading: DataOptions) -> Iterator[Dataset]:
        datasets = prediction_inputs(inputs, reading, self.preprocess.version)
        return map(_read_at_once, datasets) if _is_live(inputs) else datasets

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
        for batch in decoded_batches(self._images(inputs, {}), self.preprocess, self._batch_size):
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
    expected: int | None = None,
) -> Iterator[PredictedImage]:
    """With the `expected` count of images, it shows its progress."""
    shown: Any = progress("Predicting", expected) if expected else nullcontext(lambda count: None)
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
            source = batch.sources[index] if batch.sources else None
            found[index] = PredictedImage(rows[place], source, columns)
    images = [
        PredictedImage(unreadable_row(model, path, error, top)) if error else found[index]
        for index, (path, error) in enumerate(zip(batch.paths, batch.errors, strict=True))
    ]
    for index, part in enumerate(map(part_of, batch.sources)):
        if part != Part():
            row = replace(images[index].row, frame=part.frame, box=part.box)
            images[index] = images[index]._replace(row=row)
    return images


def unreadable_row(model: Predictor, path: str, error: str, top: int | None = None) -> Prediction:
    """It has the same columns as the model's other rows."""
    return Prediction(path, error=error, _blank=model._gives + ("top",) * (top is not None))


def _read_at_once(dataset: Dataset) -> Dataset:
    """A camera may write each frame to the same file."""
    if dataset.origin or not (isinstance(dataset.items, list) and dataset.items):
        return dataset
    file, *others = map(whole_of, dataset.items)
    if isinstance(file, Path) and all(one is file for one in others):  # an image, or its boxes
        with suppress(OSError, ValueError):  # decoding will name the cause
            if file.is_file():
                read = NamedBytes.of(file.read_bytes(), str(file))
                items = [
                    replace(one, photo=read) if isinstance(one, Crop) else read
                    for one in dataset.items
                ]
                return replace(dataset, items=items)
    return dataset


def _is_live(inputs: Any) -> bool:
    """Without a length. A progress bar or a DataLoader has `__len__` also where it has none."""
    try:
        len(inputs)
    except TypeError:
        return isinstance(inputs, Iterable)
    return False
