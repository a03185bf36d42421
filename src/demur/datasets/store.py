"""Images decoded once: in memory when they are few, else in a memory-mapped cache file."""

import hashlib
import io
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from demur.base.errors import DemurError, OutOfMemoryError, UnreadableImageError
from demur.base.files import cache_folder, replacing, write_json
from demur.base.messages import warn
from demur.base.progress import progress
from demur.base.version import VERSION
from demur.datasets.dataset import Dataset
from demur.datasets.streaming import decoded_batches, release
from demur.images.decode import Preprocess, Source, decode

MAX_BYTES_IN_MEMORY = 256 * 1024**2
CACHE_FILES_KEPT = 4
_GATHER_BYTES = 32 * 1024**2


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """The readable images of a Dataset, at the network's input size."""

    dataset: Dataset
    pixels: np.ndarray
    rows: np.ndarray
    keys: np.ndarray  # a hash of each image's pixels
    skipped: tuple[tuple[str, str], ...] = ()  # path and reason

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.dataset.required_labels()

    def subset(self, indices: np.ndarray) -> "DecodedImages":
        dataset = self.dataset.subset(indices)
        return replace(self, dataset=dataset, rows=self.rows[indices], keys=self.keys[indices])

    def among(self, classes: Sequence[str]) -> "DecodedImages":
        """The images of these classes, labelled by position in that list."""
        labels = self.dataset.labels_among(classes)
        relabelled = replace(self.dataset, labels=labels, classes=tuple(classes))
        return replace(self, dataset=relabelled).subset(np.flatnonzero(labels >= 0))

    def at(self, preprocess: Preprocess) -> "DecodedImages":
        """The same images at another size."""
        if preprocess.fits(self.pixels):
            return self
        return replace(decode_all(self.dataset, preprocess), skipped=self.skipped)

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        rows = self.rows[indices]
        taken = np.empty((len(rows), *self.pixels.shape[1:]), np.uint8)
        # The system maps whole blocks around each scattered row, so release as we go.
        step = max(1, min(64, _GATHER_BYTES // math.prod(self.pixels.shape[1:])))
        for start in range(0, len(rows), step):
            taken[start : start + step] = self.pixels[rows[start : start + step]]
            release(self.pixels)
        return taken

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def fingerprint(self) -> str:
        labels = b"" if self.dataset.labels is None else self.dataset.labels.tobytes()
        return hashlib.sha256(self.keys.tobytes() + labels).hexdigest()


def pixel_keys(pixels: np.ndarray) -> list[str]:
    return [hashlib.sha256(image.tobytes()).hexdigest()[:32] for image in pixels]


def decode_all(dataset: Dataset, preprocess: Preprocess) -> DecodedImages:
    """Unreadable files are skipped, counted and named."""
    rows = None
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
    """The cache only saves time: without it, the pixels go to a file that ends with the run."""
    try:
        path = cache_folder("pixels") / f"{_identity(dataset, preprocess)}.u8"
        if found := _from_cache(path, dataset, preprocess):
            return found
        _prune(path.parent)
        with replacing(path) as scratch, scratch.open("wb") as sink:
            index = _decode_into(sink, dataset, preprocess)
        write_json(path.with_suffix(".json"), index)
        return _mapped(path, index, preprocess), index
    except OutOfMemoryError:
        raise
    except (DemurError, OSError, ImportError) as error:
        warn(f"Going on without the cache of decoded images: {error}")
    try:
        with tempfile.TemporaryFile() as file:
            index = _decode_into(file, dataset, preprocess)
            file.flush()
            return _mapped(file, index, preprocess), index
    except OSError as error:
        raise DemurError(
            f"Cannot keep the decoded images: {error.strerror}. Set DEMUR_CACHE to a folder "
            "with room."
        ) from error


def _from_cache(
    path: Path, dataset: Dataset, preprocess: Preprocess
) -> tuple[np.ndarray, dict[str, Any]] | None:
    try:
        index = json.loads(path.with_suffix(".json").read_text())
        size = len(index["keys"]) * math.prod(preprocess.shape)
        if path.stat().st_size != size or len(index["errors"]) != len(dataset):
            return None
        pixels = _mapped(path, index, preprocess)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    # A file may have failed for a reason that has passed, such as a missing extra.
    for row, error in enumerate(index["errors"]):
        if error is not None and _error_now(dataset.source(row), preprocess) != error:
            return None
    with suppress(OSError):
        os.utime(path)
    return pixels, index


def _error_now(source: Source, preprocess: Preprocess) -> str | None:
    try:
        decode(source, preprocess.levels, preprocess.least_side, preprocess.whole_tiffs)
    except UnreadableImageError as error:
        return str(error)
    return None


def _mapped(file: Path | IO[bytes], index: dict[str, Any], preprocess: Preprocess) -> np.ndarray:
    shape = len(index["keys"]), *preprocess.shape
    return np.memmap(file, np.uint8, "r", shape=shape) if shape[0] else np.empty(shape)


def _identity(dataset: Dataset, preprocess: Preprocess) -> str:
    state = hashlib.sha256(repr((VERSION, preprocess)).encode())
    for index in range(len(dataset)):
        source = dataset.source(index)
        if isinstance(source, Path):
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
            state.update(source if isinstance(source, bytes) else preprocess(source).tobytes())
    return state.hexdigest()[:32]


def _prune(folder: Path) -> None:
    with suppress(OSError):
        newest_first = sorted(folder.glob("*.u8"), key=lambda path: -path.stat().st_mtime)
        for path in newest_first[CACHE_FILES_KEPT - 1 :]:
            path.unlink()  # first, since Windows refuses this for a file that is in use
            path.with_suffix(".json").unlink(missing_ok=True)
