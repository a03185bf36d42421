"""Batch sources: resident on the device, or streamed from the decoded store."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from demur.datasets.store import MAX_BYTES_IN_MEMORY, DecodedImages
from demur.datasets.streaming import ahead
from demur.training import distributed
from demur.training.views import TrainingBatch

_SHARE_OF_GPU_MEMORY = 0.3


def fits_on_device(store: DecodedImages, device: torch.device) -> bool:
    size = len(store) * math.prod(store.pixels.shape[1:])
    if device.type == "cuda":
        return size <= _SHARE_OF_GPU_MEMORY * torch.cuda.mem_get_info(device)[0]
    return size <= MAX_BYTES_IN_MEMORY


class _Pixels:
    def __init__(self, store: DecodedImages, device: torch.device) -> None:
        self.store, self.device, self.resident = store, device, None
        if fits_on_device(store, device):
            shape = len(store), *store.pixels.shape[1:]
            self.resident = torch.empty(shape, dtype=torch.uint8, device=device)
            for part, pixels in zip(self.resident.split(256), store.batches(256), strict=True):
                part.copy_(torch.from_numpy(pixels))

    def batches(self, order: np.ndarray) -> Iterator[Tensor]:
        if self.resident is not None:
            return (self.resident[rows] for rows in torch.from_numpy(order).to(self.device))
        return (self._sent(pixels) for pixels in ahead(self.store.take, order, threads=3))

    def _sent(self, pixels: np.ndarray) -> Tensor:
        batch = torch.from_numpy(pixels)
        return batch.pin_memory().to(self.device, non_blocking=True) if self.is_gpu else batch

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"


class BatchSource:
    """An epoch's order depends only on the seed and the epoch, so a run can resume anywhere."""

    def __init__(
        self, store: DecodedImages, outliers: DecodedImages | None, device: torch.device, seed: int
    ) -> None:
        self.device, self.seed, self.count = device, seed, len(store)
        self.known = _Pixels(store, device)
        self.outliers = None if outliers is None else _Pixels(outliers, device)

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, self.count // batch_size)

    def epoch(self, number: int, batch_size: int, first_step: int = 0) -> Iterator[TrainingBatch]:
        """`batch_size` is the total over all processes; each gets its share."""
        order = self._order(self.count, (number, 0), batch_size)[first_step:]
        labels = torch.from_numpy(self.known.store.labels[order]).to(self.device)
        outliers = iter([torch.empty(0, dtype=torch.uint8, device=self.device)] * len(order))
        if self.outliers is not None:
            others = self._order(len(self.outliers.store), (number, 1), batch_size)[first_step:]
            outliers = self.outliers.batches(others)
        return map(TrainingBatch, self.known.batches(order), labels, outliers)

    def _order(self, count: int, stream: tuple[int, int], batch_size: int) -> np.ndarray:
        processes = distributed.world_size()
        share = max(2, min(batch_size, self.count) // processes)
        shuffled = np.random.default_rng([self.seed, *stream]).permutation(count)
        order = np.resize(shuffled, (self.steps_per_epoch(batch_size), processes, share))
        return np.ascontiguousarray(order[:, distributed.rank()])
