"""A folder's images, and what has been read of them so far."""

import time

import numpy as np

from demur.labelling.describing import Described


class Pool:
    def __init__(self, count: int) -> None:
        self.is_read = np.zeros(count, bool)
        self.vectors = np.zeros((count, 0), np.float32)
        self.probabilities: np.ndarray | None = None  # by the model to teach
        self.errors: dict[int, str] = {}
        self._pace: list[tuple[float, int]] = []

    @property
    def done(self) -> int:
        return int(self.is_read.sum()) + len(self.errors)

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the latter half, since cached images come quicker and often first."""
        if len(self._pace) < 3:
            return None
        (start, before), (now, done) = self._pace[len(self._pace) // 2], self._pace[-1]
        return (now - start) * (len(self.is_read) - done) / (done - before)

    def add(self, batch: Described) -> None:
        if len(batch.numbers):
            if not self.is_read.any():
                self.vectors = self._room_for(batch.vectors)
                if batch.probabilities is not None:
                    self.probabilities = self._room_for(batch.probabilities)
            self.vectors[batch.numbers] = batch.vectors
            if self.probabilities is not None:
                self.probabilities[batch.numbers] = batch.probabilities
        self.is_read[batch.numbers] = True
        self.errors |= batch.errors
        self._pace.append((time.monotonic(), self.done))

    def _room_for(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros((len(self.is_read), rows.shape[1]), np.float32)
