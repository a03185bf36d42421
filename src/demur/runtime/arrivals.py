"""Batches from a source that may keep its next item back for any time, as a camera does."""

import contextvars
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 0.02  # seconds for which an item may wait for others
_LEAVING = 1.0  # seconds for which a reader that leaves waits for a read in progress
_END = object()


def as_they_arrive(items: Iterable[T], most: int) -> Iterator[list[T]]:
    """Runs of up to `most` items. One that was slow to come is not kept waiting, and the source is
    asked for at most one item beyond those handed on, so a camera's frames do not grow stale.

    Only another thread can give up waiting for a generator, so the source runs on one.
    """
    asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
    arrived: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def fetch(source: Iterator[T]) -> None:
        while asked.get():
            try:
                arrived.put((next(source, _END), None))
            except BaseException as error:
                arrived.put((_END, error))

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(fetch, iter(items)), daemon=True)
    thread.start()
    run: list[T] = []
    is_asked, due = False, 0.0
    try:
        while True:
            if not is_asked:
                asked.put(is_asked := True)
            if not run:
                due = time.monotonic() + PATIENCE
            try:
                item, error = arrived.get(timeout=max(0, due - time.monotonic()) if run else None)
            except queue.Empty:
                pass
            else:
                if item is _END:
                    break
                is_asked, run = False, [*run, item]
                if len(run) < most and time.monotonic() < due:
                    continue
            yield run
            run = []
        if run:
            yield run
        if error is not None:
            raise error
    finally:
        asked.put(False)
        thread.join(_LEAVING)  # the caller may release its camera next
