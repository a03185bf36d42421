"""One thread that runs the model on whatever images are waiting."""

import queue
import threading
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from demur.datasets.streaming import Batch
from demur.runtime.predictor import PredictedImage, Predictor, predicted_batch


class _Waiting(NamedTuple):
    path: str
    pixels: np.ndarray
    wants_heat: bool
    answer: Future[PredictedImage]


class Batcher:
    """It never waits to fill a batch: images gather by themselves while the last batch runs."""

    def __init__(self, model: Predictor) -> None:
        self.model, self.decide = model, model._decider()
        self.decide_with_heat = model._decider(heat_maps="heat_map" in model._gives)
        self.waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="demur-model", daemon=True)
        self.thread.start()

    def submit(
        self, path: str, pixels: np.ndarray, wants_heat: bool = False
    ) -> Future[PredictedImage]:
        self.waiting.put(item := _Waiting(path, pixels, wants_heat, Future()))
        return item.answer

    def close(self) -> None:
        self.waiting.put(None)
        self.thread.join()

    def _work(self) -> None:
        size = self.model._batch_size
        while True:
            items = [self.waiting.get()]
            while len(items) < size and not self.waiting.empty():
                items.append(self.waiting.get())
            if wanted := [i for i in items if i and i.answer.set_running_or_notify_cancel()]:
                self._answer(wanted)
            if any(item is None for item in items):
                return

    def _answer(self, items: list[_Waiting]) -> None:
        paths, pixels, wants_heat, answers = zip(*items, strict=True)
        try:
            batch = Batch(list(paths), [None] * len(items), np.stack(pixels))
            decide = self.decide_with_heat if any(wants_heat) else self.decide
            results = predicted_batch(self.model, batch, decide)
        except Exception as error:  # these requests fail; the thread must live for the next
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, result in zip(answers, results, strict=True):
                answer.set_result(result)
