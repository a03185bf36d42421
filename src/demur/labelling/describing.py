"""One short vector for each image, by way of the feature cache that `train` and `teach` read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import PLAIN
from demur.base.devices import choose_device
from demur.base.errors import DemurError
from demur.base.options import TrainOptions
from demur.datasets.dataset import Dataset
from demur.datasets.streaming import decoded_batches
from demur.features import runner
from demur.features.outputs import Needs
from demur.fitting.frozen import planned_caches
from demur.fitting.inputs import TrainingData
from demur.fitting.planning.plan import FROZEN, make_plan
from demur.images.decode import Preprocess
from demur.model.model import Model
from demur.model.reference import sketch
from demur.networks.network import FEATURES


class Described(NamedTuple):
    """One batch."""

    numbers: np.ndarray  # of the readable images
    vectors: np.ndarray
    probabilities: np.ndarray | None  # of the classes, where a model described them
    errors: dict[int, str]


@dataclass(frozen=True)
class Describer:
    preprocess: Preprocess
    batch_size: int
    describe: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]

    @classmethod
    def planned(cls, images: Dataset, options: TrainOptions) -> "Describer":
        """With the backbones that `train` would take for these images."""
        options, device = on_frozen_backbone(options), choose_device(options.device)
        plan, preprocess = make_plan(TrainingData(images, None, None, None), options, device)
        caches = planned_caches(plan, options, preprocess.height, len(images), device).values()

        def describe(pixels: np.ndarray) -> tuple[np.ndarray, None]:
            records = (np.concatenate(cache.of_batch(pixels, PLAIN)) for cache in caches)
            return sketch(torch.cat([one for own in records for one in _readouts(own)], 1)), None

        size = runner.batch_size_for([cache.network for cache in caches], Needs())
        return cls(preprocess, size, describe)

    @classmethod
    def of_model(cls, model: Model) -> "Describer":
        """As the model describes the known images that it keeps."""
        explain = model._explainer(cache=True)

        def describe(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            columns = explain(pixels).columns()
            return columns["features"], columns["probabilities"]

        return cls(model.preprocess, model._batch_size, describe)

    def batches(self, images: Dataset, order: np.ndarray) -> Iterator[Described]:
        for index, batch in enumerate(
            decoded_batches([images.subset(order)], self.preprocess, self.batch_size)
        ):
            numbers = order[index * self.batch_size :][: self.batch_size]
            errors = {int(n): why for n, why in zip(numbers, batch.errors, strict=True) if why}
            readable = numbers[[not why for why in batch.errors]]
            with torch.no_grad():
                vectors, probabilities = (
                    self.describe(batch.pixels) if len(readable) else (np.empty((0, 0)), None)
                )
            yield Described(readable, vectors, probabilities, errors)


def on_frozen_backbone(options: TrainOptions) -> TrainOptions:
    if options.recipe not in ("auto", "fast", FROZEN):
        raise DemurError(
            f"Labelling needs a frozen backbone: --recipe {FROZEN} or fast, not '{options.recipe}'."
        )
    return replace(options, recipe=FROZEN) if options.recipe == "auto" else options


def _readouts(records: np.ndarray) -> Iterator[Tensor]:
    """The whole image, and its middle half: without labels, that is the best guess at where the
    classes differ."""
    yield normalize(torch.from_numpy(records[FEATURES].copy()))
    for name in records.dtype.names or ():
        if (cells := records[name]).ndim == 4:
            top, left = (side // 4 for side in cells.shape[1:3])
            middle = cells[:, top : -top or None, left : -left or None]
            yield normalize(torch.from_numpy(middle.copy()).float().mean(dim=(1, 2)))
