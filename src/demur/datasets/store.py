"""Images decoded once: in memory when they are few, else in a memory-mapped cache file."""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.file_cache import cached_folder
from demur.base.messages import warn
from demur.base.progress import progress
from demur.base.version import VERSION
from demur.datasets.clips import as_read_by
from demur.datasets.dataset import Dataset
from demur.datasets.streaming import decoded_batches, release
from demur.images.decode import Preprocess
from demur.images.sources import Crop, Source, container_of, part_of

MAX_BYTES_IN_MEMORY = 256 * 1024**2
_GATHER_BYTES = 32 * 1024**2


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """The readable images of a Dataset, at the network's input size."""

    dataset: Dataset
    pixels: np.ndarray
    rows: np.ndarray
    keys: np.ndarray  # a hash of each image's pixels
    skipped: tuple[tuple[str, str], ...] = ()  # path and reason
    near_duplicates: np.ndarray | None = None  # a number for each image, shared by near copies
    whole_units: np.ndarray | None = None  # what belongs together, if a split may part some of it

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.dataset.required_labels()

    def subset(self, indices: np.ndarray) -> "DecodedImages":
        copies, whole = self.near_duplicates, self.whole_units
        return replace(
            self,
            dataset=self.dataset.subset(indices),
            rows=self.rows[indices],
            keys=self.keys[indices],
            near_duplicates=None if copies is None else copies[indices],
            whole_units=None if whole is None else whole[indices],
        )

    def among(self, classes: Sequence[str]) -> "DecodedImages":
        """The images of these classes, labelled by position in that list."""
        labels = self.dataset.labels_among(classes)
        relabelled = replace(self.dataset, labels=labels, classes=tuple(classes))
        return replace(self, dataset=relabelled).subset(np.flatnonzero(labels >= 0))

    def at(self, preprocess: Preprocess) -> "DecodedImages":
        """The same images at another size."""
        if self.pixels.shape[1:] == preprocess.shape:
            return self
        return replace(decode_all(self.dataset, preprocess), skipped=self.skipped)

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        rows = self.rows[indices]
        taken = np.empty((len(rows), *self.pixels.shape[1:]), np.uint8)
        # The system maps whole blocks around each scattered row, so release as we go.
        step = self._rows_at_once
        for start in range(0, len(rows), step):
            taken[start : start + step] = self.pixels[rows[start : start + step]]
            release(self.pixels)
        return taken

    @property
    def _rows_at_once(self) -> int:
        return max(1, min(64, _GATHER_BYTES // math.prod(self.pixels.shape[1:])))

    def batches(self, size: int | None = None) -> Iterator[np.ndarray]:
        """Without a size, each takes little memory, however large the images are."""
        size = size or self._rows_at_once
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def fingerprint(self) -> str:
        labels = b"" if self.dataset.labels is None else self.dataset.labels.tobytes()
        return hashlib.sha256(self.keys.tobytes() + labels).hexdigest()


def pixel_keys(pixels: np.ndarray) -> list[str]:
    return [hashlib.sha256(image.tobytes()).hexdigest()[:32] for image in pixels]


def decode_all(dataset: Dataset, preprocess: Preprocess) -> DecodedImages:
    """Unreadable files are skipped, counted and named."""
    rows, dataset = None, as_read_by(preprocess.version, dataset)
    if preprocess.fits(dataset.items):
        index = _decode_into(None, dataset, preprocess)
        pixels, rows = np.asanyarray(dataset.items), dataset.rows
    elif len(dataset) * math.prod(preprocess.shape) <= MAX_BYTES_IN_MEMORY:
        buffer = io.BytesIO()
        index = _decode_into(buffer, dataset, preprocess)
        pixels = np.frombuffer(buffer.getbuffer(), np.uint8).reshape(-1, *preprocess.shape)
    else:
        pixels, index = _cached(dataset, preprocess)
    errors = index["errors"]
    skipped = tuple((dataset.path(i), error) for i, error in enumerate(errors) if error)
    report_unreadable(skipped, len(dataset), dataset)
    readable = replace(
        dataset.subset(np.flatnonzero([error is None for error in errors])), origin=dataset.origin
    )
    rows = np.arange(len(pixels)) if rows is None else rows
    return DecodedImages(readable, pixels, rows, np.array(index["keys"], dtype="S32"), skipped)


def report_unreadable(skipped: Sequence[tuple[str, str]], total: int, dataset: Dataset) -> None:
    name = dataset.origin or dataset.name
    if total == 0:
        raise DemurError(f"There are no images in {name}.")
    if len(skipped) == total:
        path, reason = skipped[0]
        raise DemurError(f"None of the {total} images of {name} can be read. {path}: {reason}.")
    for path, reason in skipped:
        warn(f"Skipped {path}: {reason}.")
    if skipped:
        warn(f"Skipped {len(skipped)} unreadable of the {total} images in {name}.")


def _decode_into(
    sink: IO[bytes] | None, dataset: Dataset, preprocess: Preprocess
) -> dict[str, Any]:
    keys, errors = [], []
    batch_size = max(1, min(256, 2**21 // math.prod(preprocess.shape)))
    with progress(f"Reading {dataset.name}", len(dataset)) as advance:
        for batch in decoded_batches([dataset], preprocess, batch_size):
            if sink is not None:
                sink.write(batch.pixels.tobytes())
            keys += pixel_keys(batch.pixels)
            errors += batch.errors
            advance(len(batch.errors))
    return {"keys": keys, "errors": errors}


def _cached(dataset: Dataset, preprocess: Preprocess) -> tuple[np.ndarray, dict[str, Any]]:
    def fill(folder: Path) -> None:
        with (folder / "pixels.u8").open("wb") as sink:
            index = _decode_into(sink, dataset, preprocess)
        (folder / "index.json").write_text(json.dumps(index))

    def is_whole(folder: Path) -> bool:
        try:
            errors = _mapped(folder, preprocess)[1]["errors"]
        except (OSError, ValueError, KeyError, TypeError):
            return False
        # A file may have failed for a reason that has passed, such as a missing extra.
        return len(errors) == len(dataset) and all(
            error is None or _error_now(dataset.source(row), preprocess) == error
            for row, error in enumerate(errors)
        )

    folder = cached_folder("pixels", _identity(dataset, preprocess), fill, is_whole)
    return _mapped(folder, preprocess)


def _error_now(source: Source, preprocess: Preprocess) -> str | None:
    try:
        preprocess(source)
    except UnreadableImageError as error:
        return str(error)
    return None


def _mapped(folder: Path, preprocess: Preprocess) -> tuple[np.ndarray, dict[str, Any]]:
    """A file of pixels that is too short raises ValueError."""
    index = json.loads((folder / "index.json").read_text())
    shape = len(index["keys"]), *preprocess.shape
    if not index["keys"]:
        return np.empty(shape, np.uint8), index
    return np.memmap(folder / "pixels.u8", np.uint8, "r", shape=shape), index


def _identity(dataset: Dataset, preprocess: Preprocess) -> str:
    state = hashlib.sha256(repr((VERSION, preprocess)).encode())
    for index in range(len(dataset)):
        part = dataset.source(index)
        state.update(repr((part_of(part), isinstance(part, Crop) and part.photo_size)).encode())
        if isinstance(source := container_of(part), Path):
            state.update(os.fsencode(source.absolute()))
            with suppress(OSError, ValueError):
                status = source.stat()
                state.update(
                    repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
                )
        elif isinstance(source, np.ndarray):
            state.update(repr(source.shape).encode() + source.tobytes())
            release(dataset.items)
        else:
            with suppress(UnreadableImageError):
                state.update(source if isinstance(source, bytes) else preprocess(part).tobytes())
    return state.hexdigest()[:32]
