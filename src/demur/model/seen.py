"""Recognising images that a model has seen, without keeping anything that shows them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import interpolate

from demur.datasets.store import DecodedImages
from demur.features.near_duplicates import COPIED, NEIGHBOURS, groups_within, reach_of_chance
from demur.features.neighbours import nearest, squared

# These three define the stored fingerprints, so they belong to the file format.
FINGERPRINT_SIZE, _SIDE = 48, 12
_COLOUR_WEIGHT = 0.3  # JPEG keeps colour less well than brightness

# Distances are mean squared differences of grey levels. The shares were set by saving and resizing
# images of ten sets again, beside honest images of the same sets (docs/scores.md).
_FARTHEST_COPY = 12.0**2
_OF_FOURTH_NEAREST = 0.1  # the fourth, since a few versions of the image may have been seen
_OF_CLOSEST_PAIRS, _CLOSEST_PAIRS = 0.4, 0.02
_SAME_PICTURE = 3.0**2  # what JPEG at quality 60 does to a small image
_AS_NEAR = 2  # several versions of one picture may have been seen
_MOST_SAMPLED = 1000
OUTLIER = -1  # the label of an image of no known class


def short_keys(keys: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.array([int(key[:15], 16) for key in keys], dtype=np.int64)


class Traces(NamedTuple):
    """What images are recognised by."""

    keys: np.ndarray  # 60 bits of the pixels' hash
    fingerprints: np.ndarray  # (N, 3, size): as it is, and mirrored each way

    @classmethod
    def of(cls, *sets: DecodedImages | None) -> "Traces":
        none, given = np.zeros((0, 3, FINGERPRINT_SIZE), np.float32), list(filter(None, sets))
        found = [_fingerprints(pixels) for images in given for pixels in images.batches()]
        keys = [key for images in given for key in images.keys]
        return cls(short_keys(keys), np.concatenate([none, *found]))

    @classmethod
    def of_batch(cls, keys: Sequence[str], pixels: np.ndarray) -> "Traces":
        return cls(short_keys(keys), _fingerprints(pixels))

    @classmethod
    def joined(cls, several: Sequence["Traces"]) -> "Traces":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    def rows(self, rows: np.ndarray) -> "Traces":
        return Traces(self.keys[rows], self.fingerprints[rows])

    def are_one_picture(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        plain = self.fingerprints[:, 0]
        return np.square(plain[first] - plain[second]).sum(axis=1) <= _SAME_PICTURE


@dataclass(frozen=True, eq=False)
class SeenImages:
    """An image is one of these if it has the same pixels, or is a copy under the same label. The
    label keeps apart classes that mirror each other, and a part from itself with a small fault."""

    keys: np.ndarray
    fingerprints: np.ndarray  # (M, size), in half precision; there may be fewer than keys
    labels: np.ndarray  # of the fingerprints

    @classmethod
    def of(cls, *known: DecodedImages, outliers: DecodedImages | None = None) -> "SeenImages":
        sets = [(images, images.labels) for images in known]
        sets += [(outliers, np.full(len(outliers), OUTLIER))] if outliers else []
        if not sets:
            return cls.by_keys()
        traces = Traces.of(*(images for images, _ in sets))
        return cls.from_traces(traces, np.concatenate([labels for _, labels in sets]))

    @classmethod
    def from_traces(cls, traces: Traces, labels: np.ndarray) -> "SeenImages":
        keys, rows = np.unique(traces.keys, return_index=True)
        plain = traces.fingerprints[rows, 0]
        return cls(keys, plain.astype(np.float16), labels[rows].astype(np.int32))

    @classmethod
    def by_keys(cls, keys: Sequence[int] | np.ndarray = ()) -> "SeenImages":
        fingerprints = np.zeros((0, FINGERPRINT_SIZE), np.float16)
        return cls(np.asarray(keys, np.int64), fingerprints, np.zeros(0, np.int32))

    @classmethod
    def joined(cls, *several: "SeenImages") -> "SeenImages":
        columns = zip(*(one.as_arrays().values() for one in several), strict=True)
        return cls(*map(np.concatenate, columns))

    def as_arrays(self) -> dict[str, np.ndarray]:
        return {"keys": self.keys, "fingerprints": self.fingerprints, "labels": self.labels}

    def recognises(self, traces: Traces, labels: np.ndarray | None) -> np.ndarray:
        """A mask of the images. Without labels, a copy of any seen image counts."""
        is_copy = np.zeros(len(traces.keys), bool)
        for label in np.unique(self.labels):
            rows = np.flatnonzero(~is_copy if labels is None else labels == label)
            if len(rows):
                seen = self.fingerprints[self.labels == label]
                is_copy[rows] = self._are_copies(traces.fingerprints[rows], seen)
        if labels is None and is_copy.any():  # an image may only lie near another class's stray
            is_copy[is_copy] = self._are_copies(traces.fingerprints[is_copy], self.fingerprints)
        return is_copy | np.isin(traces.keys, self.keys)

    def copies_of(self, traces: Traces) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows, of a new image and of a seen one that is the same picture, whatever their
        labels. A mirror image is another picture, and so is a part with a mark on it."""
        if not len(traces.keys):
            return np.zeros(0, int), np.zeros(0, int)
        plain, seen = traces.fingerprints[:, :1], self.fingerprints
        near = nearest(plain[:, 0], seen, min(NEIGHBOURS, len(seen)), metric=squared)
        reach = np.minimum(_AS_NEAR * near.distances[:, :1], _SAME_PICTURE)
        is_copy = self._are_copies(plain, seen)[:, None] & (near.distances <= reach)
        _, exact, own = np.intersect1d(traces.keys, self.keys, return_indices=True)
        return np.append(is_copy.nonzero()[0], exact), np.append(near.rows[is_copy], own)

    def copies_among(self, traces: Traces) -> np.ndarray:
        """A number for each new image, shared by copies of one picture, however many they are.
        The seen images tell how close distinct ones come."""
        reach = min(_SAME_PICTURE, COPIED * float(np.median(self._spacing)))
        return groups_within(traces.fingerprints[:, 0], reach, squared)

    def _are_copies(self, versions: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """A copy lies far closer than seen images come to each other; or, since those may hold
        copies themselves, far closer than its other neighbours."""
        count, queries = min(NEIGHBOURS, len(seen) // 2), versions.reshape(-1, FINGERPRINT_SIZE)
        distances = nearest(queries, seen, max(1, count), metric=squared).distances
        reach = _OF_CLOSEST_PAIRS * np.quantile(self._spacing, _CLOSEST_PAIRS)
        if count > 1:
            by_chance = reach_of_chance(distances, _to_others(seen, count))
            ordinary = distances[:, :4].max(axis=1)
            reach = np.maximum(reach, np.minimum(_OF_FOURTH_NEAREST * ordinary, by_chance))
        is_copy = distances[:, 0] < np.minimum(reach, _FARTHEST_COPY)
        return is_copy.reshape(len(versions), -1).any(axis=1)

    @cached_property
    def _spacing(self) -> np.ndarray:
        return _to_others(self.fingerprints, 1) if len(self.fingerprints) > 1 else np.zeros(1)


def _to_others(fingerprints: np.ndarray, count: int) -> np.ndarray:
    """From each of a sample to its nearest others."""
    sample = fingerprints[:: -(-len(fingerprints) // _MOST_SAMPLED)]
    return nearest(sample, fingerprints, count + 1, metric=squared).distances[:, 1:]


def _fingerprints(pixels: np.ndarray) -> np.ndarray:
    """Random projections of a thumbnail. They keep distances (Johnson and Lindenstrauss 1984), but
    are too few to give even the thumbnail back."""
    images = torch.tensor(pixels).permute(0, 3, 1, 2).float() - 128
    small = interpolate(images, (_SIDE, _SIDE), mode="bilinear", antialias=True)
    grey = (small * small.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
    small = grey + _COLOUR_WEIGHT * (small - grey)
    versions = torch.stack([small, small.flip(3), small.flip(2)], dim=1).flatten(2)
    return versions.numpy() @ _projection()


@cache
def _projection() -> np.ndarray:
    count = 3 * _SIDE**2 * FINGERPRINT_SIZE
    signs = [byte % 2 * 2 - 1 for byte in hashlib.shake_128(b"demur fingerprint").digest(count)]
    return np.array(signs, np.float32).reshape(-1, FINGERPRINT_SIZE) / count**0.5
