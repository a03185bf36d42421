"""Nearest neighbours, in bounded memory and in near-linear time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE, _DISTANCES_AT_ONCE = 1024, 4_000_000
_LARGEST_BLOCK, _CUTS = 2048, 4

Metric = Callable[[Tensor, Tensor], Tensor]  # queries x points


class Nearest(NamedTuple):
    rows: np.ndarray  # (N, count), the nearest first
    distances: np.ndarray  # infinite where there are too few others

    @classmethod
    def of(cls, distances: Tensor, count: int) -> "Nearest":
        least = distances.topk(min(count, distances.shape[1]), largest=False)
        return cls(least.indices.cpu().numpy(), least.values.cpu().numpy())


def cosine(queries: Tensor, points: Tensor) -> Tensor:
    """Between unit vectors."""
    return (1 - queries @ points.T).clamp(min=0)


def squared(queries: Tensor, points: Tensor) -> Tensor:
    """Euclidean. Centring keeps the precision for points that lie close together."""
    centre = points.mean(dim=0)
    return torch.cdist(queries - centre, points - centre).square()


def as_points(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


def nearest(
    queries: np.ndarray,
    points: np.ndarray,
    count: int,
    are_same: bool = False,
    metric: Metric = cosine,
) -> Nearest:
    """Exactly. With `are_same`, a point is not its own neighbour."""
    wide, found = as_points(points), []
    step = min(_ROWS_AT_ONCE, 1 + _DISTANCES_AT_ONCE // len(points))
    for start in range(0, len(queries), step):
        distances = metric(as_points(queries[start : start + step]), wide)
        if are_same:
            distances.diagonal(start).fill_(torch.inf)
        found.append(Nearest.of(distances, count))
    return Nearest(*map(np.concatenate, zip(*found, strict=True)))


def nearest_within(points: np.ndarray, count: int, metric: Metric = cosine) -> Nearest:
    """Each point's nearest others: the best that it meets in any of the `blocks`."""
    shape = len(points), min(count, len(points))
    rows, distances = np.zeros(shape, int), np.full(shape, np.inf, np.float32)
    for block in blocks(torch.from_numpy(np.ascontiguousarray(points))):
        own = points[block]
        new = nearest(own, own, count, True, metric)
        is_held = np.isfinite(distances[block])[:, None]
        is_old = ((block[new.rows][:, :, None] == rows[block][:, None]) & is_held).any(axis=2)
        both = np.hstack([distances[block], np.where(is_old, np.inf, new.distances)])
        best = Nearest.of(as_points(both), shape[1])
        rows[block] = np.take_along_axis(np.hstack([rows[block], block[new.rows]]), best.rows, 1)
        distances[block] = best.distances
    return Nearest(rows, distances)


def blocks(points: Tensor, cuts: int = _CUTS) -> Iterator[np.ndarray]:
    """Rows to compare with each other. A large set is halved at random until the halves are small,
    several times over: close points seldom part every time, and the work stays near linear."""
    if len(points) <= 2 * _LARGEST_BLOCK:
        yield np.arange(len(points))
        return
    random, waiting = np.random.default_rng(0), [np.arange(len(points))] * cuts
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _LARGEST_BLOCK:
            yield rows
            continue
        one, other = points[random.choice(rows, 2, replace=False)].float()
        pieces = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
        along = torch.cat([points[piece].float() @ (one - other) for piece in pieces])
        waiting += np.array_split(rows[np.argsort(along.cpu().numpy(), kind="stable")], 2)
