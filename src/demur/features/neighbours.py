"""Nearest neighbours among unit vectors, in bounded memory and in near-linear time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_ROWS_AT_ONCE, _DISTANCES_AT_ONCE = 1024, 4_000_000
_LARGEST_BLOCK, _CUTS = 1024, 4


class Nearest(NamedTuple):
    rows: np.ndarray  # (N, count), the nearest first
    distances: np.ndarray  # cosine distances; infinite where there are too few others


def nearest(queries: np.ndarray, points: np.ndarray, count: int, are_same: bool = False) -> Nearest:
    """Exactly. With `are_same`, a point is not its own neighbour."""
    wide, found = points.astype(np.float32, copy=False), []
    step = min(_ROWS_AT_ONCE, 1 + _DISTANCES_AT_ONCE // len(points))
    for start in range(0, len(queries), step):
        distances = 1 - queries[start : start + step].astype(np.float32) @ wide.T
        if are_same:
            np.fill_diagonal(distances[:, start:], np.inf)
        found.append(_least(np.arange(len(points))[None], distances.clip(min=0), count))
    return Nearest(*map(np.concatenate, zip(*found, strict=True)))


def nearest_within(points: np.ndarray, count: int) -> Nearest:
    """Each point's nearest others. A large set is halved at random until the halves are small,
    several times over, and each point keeps the best that it met."""
    if len(points) <= _LARGEST_BLOCK * _CUTS:
        return nearest(points, points, count, are_same=True)
    random = np.random.default_rng(0)
    rows, distances = np.zeros((len(points), count), int), np.full((len(points), count), np.inf)
    for _ in range(_CUTS):
        for block in _blocks(points, random):
            own = points[block]
            new = nearest(own, own, count, are_same=True)
            is_held = np.isfinite(distances[block])[:, None]
            is_old = ((block[new.rows][:, :, None] == rows[block][:, None]) & is_held).any(axis=2)
            rows[block], distances[block] = _least(
                np.hstack([rows[block], block[new.rows]]),
                np.hstack([distances[block], np.where(is_old, np.inf, new.distances)]),
                count,
            )
    return Nearest(rows, distances)


def _blocks(points: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    waiting = [np.arange(len(points))]
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _LARGEST_BLOCK:
            yield rows
            continue
        one, other = points[random.choice(rows, 2, replace=False)].astype(np.float32)
        pieces = np.array_split(rows, len(rows) // _ROWS_AT_ONCE)
        along = np.concatenate(
            [points[piece].astype(np.float32) @ (one - other) for piece in pieces]
        )
        waiting += np.array_split(rows[np.argsort(along, kind="stable")], 2)


def _least(rows: np.ndarray, distances: np.ndarray, count: int) -> Nearest:
    count = min(count, distances.shape[1])
    places = np.argpartition(distances, count - 1, axis=1)[:, :count]
    least = np.take_along_axis(distances, places, axis=1)
    order = np.argsort(least, axis=1, kind="stable")
    chosen = np.take_along_axis(rows, np.take_along_axis(places, order, axis=1), axis=1)
    return Nearest(chosen, np.take_along_axis(least, order, axis=1))
