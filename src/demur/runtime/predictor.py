"""What a model file and an exported file both do: from any input to rows."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.progress import progress
from demur.datasets.dataset import Dataset
from demur.datasets.sources import Data, open_inputs
from demur.datasets.streaming import Batch, decoded_batches
from demur.images.decode import Preprocess, Source
from demur.runtime import heat
from demur.runtime.verdicts import Prediction, Verdicts, extended, predictions

if TYPE_CHECKING:
    from demur.model.reference import Examples

Decide = Callable[[np.ndarray], Verdicts[np.ndarray]]  # from uint8 (N, height, width, 3)


class Answer(NamedTuple):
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
    def batch_size(self) -> int:
        """How many images it takes at once on its device."""

    @property
    @abstractmethod
    def gives(self) -> tuple[str, ...]:
        """Which it has of `unsure`, `label_set` and `heat_map`."""

    @property
    @abstractmethod
    def most_false_alarms(self) -> float:
        """A bound on the true rate, allowing for the luck of the calibration images."""

    @property
    def examples(self) -> "Examples | None":
        """Small pictures of training images, if it keeps any."""
        return None

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """What `demur info --json` writes."""

    @abstractmethod
    def decider(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        """A function from decoded pixels to Verdicts of arrays."""

    def explainer(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        """As `decider`, with the columns `features` and `reason` where it can give them."""
        return self.decider(false_alarm, cache, heat_maps)

    def predict(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        *,
        top: int | None = None,
        cache: bool = False,
    ) -> list[Prediction]:
        """One Prediction for each image, in order; an unreadable one gets its `error`.

        `false_alarm` replaces the model's rate. `top` lists that many of the likeliest classes.
        With `cache`, a frozen backbone's features are kept on disk and taken from there.
        """
        return list(self.stream(inputs, false_alarm, top=top, cache=cache))

    def stream(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        data_root: str | None = None,
        show_progress: bool = False,
        *,
        top: int | None = None,
        cache: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, holding only a few batches at a time."""
        if top is not None and not (isinstance(top, numbers.Integral) and top >= 1):
            raise DemurError(f"top must be a whole number of at least 1, not {top!r}.")
        decide = self.decider(false_alarm, cache)
        for answer in self.answers(inputs, decide, top, data_root, show_progress):
            yield answer.row

    def predict_proba(self, inputs: Data) -> np.ndarray:
        """Calibrated probabilities, (images, classes), of unknown images too."""
        decide = self.decider()
        return self._stacked(inputs, lambda pixels: decide(pixels).probabilities)

    def heat_maps(self, inputs: Data) -> list[np.ndarray]:
        """For each image, float32 of its upright (height, width). 0 is an ordinary place, and
        above 1 is stranger than any place in all but the false-alarm share of known images."""
        maps = []
        for answer in self.answers(inputs, self.decider(heat_maps=True)):
            row, source, patches = answer.row, answer.source, answer.heat_map
            if source is None or patches is None:
                raise UnreadableImageError(f"Cannot read {row.path}: {row.error}.")
            size = self.preprocess.upright(source).size
            maps.append(heat.enlarged(patches, size, self.preprocess))
        return maps

    def answers(
        self,
        inputs: Data,
        decide: Decide,
        top: int | None = None,
        data_root: str | None = None,
        show_progress: bool = False,
    ) -> Iterator[Answer]:
        """Each image's row, with what a picture of it needs."""
        datasets: Iterable[Dataset] = open_inputs(inputs, data_root)
        shown: Any = nullcontext(lambda count: None)
        if show_progress:
            datasets = list(datasets)
            shown = progress("Predicting", sum(map(len, datasets)))
        with shown as advance:
            for batch in decoded_batches(datasets, self.preprocess, self.batch_size):
                yield from self.answers_to(batch, decide, top)
                advance(len(batch.paths))

    def answers_to(self, batch: Batch, decide: Decide, top: int | None = None) -> list[Answer]:
        """As `answers`, for one decoded batch."""
        readable = [index for index, error in enumerate(batch.errors) if not error]
        found = {}
        if readable:
            verdicts = decide(batch.pixels)
            rows = predictions([batch.paths[i] for i in readable], verdicts, self.classes, top)
            for place, index in enumerate(readable):
                columns = {name: column[place] for name, column in verdicts.columns().items()}
                source = batch.sources[place] if batch.sources else None
                found[index] = Answer(rows[place], source, columns)
        return [
            Answer(self.unreadable(path, error, top)) if error else found[index]
            for index, (path, error) in enumerate(zip(batch.paths, batch.errors, strict=True))
        ]

    def unreadable(self, path: str, error: str, top: int | None = None) -> Prediction:
        """The row of an image that could not be read. It has the same columns as the others."""
        asked = [name for name in self.gives if name != "heat_map"] + ["top"] * (top is not None)
        return extended(Prediction(path, error=error), dict.fromkeys(asked))

    def _check_heat_maps(self, are_wanted: bool) -> None:
        if are_wanted and "heat_map" not in self.gives:
            raise DemurError("This model has no heat maps. Train with --heat-maps or --one-class.")

    def _stacked(self, inputs: Data, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A row for each image. An unreadable one is an error, since it would shift the rest."""
        rows = []
        for batch in decoded_batches(open_inputs(inputs), self.preprocess, self.batch_size):
            for path, error in zip(batch.paths, batch.errors, strict=True):
                if error:
                    raise UnreadableImageError(f"Cannot read {path}: {error}.")
            rows.append(compute(batch.pixels))
        if not rows:
            rows = [compute(np.zeros((1, *self.preprocess.shape), np.uint8))[:0]]
        return np.concatenate(rows)
