"""Decoding on threads, a bounded distance ahead of the consumer."""

import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.images.decode import Cutter, Preprocess
from demur.images.frames import Frame
from demur.images.sources import Crop, Source, Whole, whole_of

T = TypeVar("T")
U = TypeVar("U")
THREADS = min(8, os.cpu_count() or 1)
_MOST_BOXES = 256  # that are cut from one decoding of a photo


@dataclass(frozen=True)
class Batch:
    """A path and an error (or None) for every input; pixels for those without an error."""

    paths: list[str]
    errors: list[str | None]
    pixels: np.ndarray
    sources: Sequence[Source] = ()  # of every input


def ahead(
    work: Callable[[T], U], items: Iterable[T], threads: int = THREADS
) -> Generator[U, None, None]:
    """`map` on threads, in order, holding few results at a time."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def release(array: object) -> None:
    """Hand back the pages of a mapped file, which otherwise stay in the process's memory."""
    if not (isinstance(array, np.memmap) and array.mode == "r" and hasattr(mmap, "MADV_DONTNEED")):
        return
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


def decoded_batches(
    datasets: Iterable[Dataset], preprocess: Preprocess, batch_size: int
) -> Iterator[Batch]:
    def prepare(job: list[_Input]) -> list[_Prepared]:
        cut, prepared = Cutter(preprocess), []
        for dataset, index, source, whole in job:
            try:
                loaded = replace(source, photo=whole) if isinstance(source, Crop) else whole
                found: np.ndarray | str = preprocess(cut(loaded))
            except UnreadableImageError as error:
                found = str(error)
            prepared.append(_Prepared(dataset, dataset.file(index), source, found))
        return prepared

    def prepared_jobs() -> Generator[list[_Prepared], None, None]:
        # One zip after another, since unpacking a later one may push this one out of the cache.
        for _, own in itertools.groupby(datasets, lambda one: one.archive and one.archive.file):
            yield from ahead(prepare, _jobs(_inputs(own), batch_size))

    with closing(prepared_jobs()) as jobs:
        for chunk in chunks(itertools.chain.from_iterable(jobs), batch_size):
            readable = [one for one in chunk if not isinstance(one.pixels, str)]
            pixels = np.empty((len(readable), *preprocess.shape), np.uint8)
            for place, one in enumerate(readable):
                pixels[place] = one.pixels
            for dataset in {one.dataset for one in chunk}:
                release(dataset.items)
            yield Batch(
                [one.path for one in chunk],
                [one.pixels if isinstance(one.pixels, str) else None for one in chunk],
                pixels,
                [one.source for one in chunk],
            )


class _Input(NamedTuple):
    dataset: Dataset
    row: int
    source: Source
    whole: Whole  # what to decode; the same object for the boxes of one photo


class _Prepared(NamedTuple):
    dataset: Dataset
    path: str
    source: Source
    pixels: np.ndarray | str  # or why there are none


def _inputs(datasets: Iterable[Dataset]) -> Iterator[_Input]:
    """Frames are loaded here, since a video decodes only in order."""
    last: Any = None
    for dataset in datasets:
        for index in range(len(dataset)):
            source = dataset.source(index)
            if (own := whole_of(source)) is not last:
                last, whole = own, own.loaded() if isinstance(own, Frame) else own
            yield _Input(dataset, index, source, whole)


def _jobs(inputs: Iterable[_Input], size: int) -> Iterator[list[_Input]]:
    """A job keeps a photo's boxes together, and ends at a frame, whose full size it holds."""
    job: list[_Input] = []
    for one in inputs:
        is_full = len(job) >= size or (job and isinstance(job[-1].whole, Frame))
        if is_full and (one.whole is not job[-1].whole or len(job) >= size + _MOST_BOXES):
            yield job
            job = []
        job.append(one)
    if job:
        yield job
