"""Decoding on threads, a bounded distance ahead of the consumer."""

import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.images.decode import Preprocess, Source

T = TypeVar("T")
U = TypeVar("U")
THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Batch:
    """A path and an error (or None) for every input; pixels for those without an error."""

    paths: list[str]
    errors: list[str | None]
    pixels: np.ndarray
    sources: Sequence[Source] = ()  # of those pixels


def ahead(work: Callable[[T], U], items: Iterable[T], threads: int = THREADS) -> Iterator[U]:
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
    def read(chunk: list[tuple[Dataset, int]]) -> Batch:
        pixels = np.empty((len(chunk), *preprocess.shape), np.uint8)
        errors: list[str | None] = []
        sources: list[Source] = []
        for dataset, index in chunk:
            try:
                source = dataset.source(index)
                pixels[len(sources)] = preprocess(source)
            except UnreadableImageError as error:
                errors.append(str(error))
            else:
                errors.append(None)
                sources.append(source)
        for dataset in {dataset for dataset, _ in chunk}:
            release(dataset.items)
        paths = [dataset.path(index) for dataset, index in chunk]
        return Batch(paths, errors, pixels[: len(sources)], sources)

    images = ((dataset, index) for dataset in datasets for index in range(len(dataset)))
    return ahead(read, chunks(images, batch_size))
