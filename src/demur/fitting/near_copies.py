"""Near copies: images so alike that one, held out, would only be vouched for by the other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from demur.base.concat import joined
from demur.base.messages import say, warn
from demur.calibration import splits
from demur.datasets.store import DecodedImages
from demur.fitting.inputs import TrainingInputs

# Distances are cosine distances from the mean image, as shares of an ordinary distance.
RELATED = 0.4  # of the class's median: shots of one scene, in a pretrained backbone's features
BESIDE_BURST = 0.5  # the same, where one of the two is in a burst: its shots drift apart
COPIED = 0.2  # versions of one photo
ALIKE = 0.25  # thumbnails, which show copies but not other shots of a scene
_CLOSER_THAN_OTHER_CLASSES = 0.7  # or what two images share is a style, as sketches do
_NEIGHBOURS = 12
_LEAST_BURST = 3
_LARGEST_BLOCK, _CUTS = 2048, 4
_LARGEST_SHARE_OF_CLASS, _ALWAYS_SMALL = 1 / 3, 8
_THUMBNAIL = 8
_MOST_SAMPLED = 200

Describe = Callable[[DecodedImages], Tensor]  # images x features


@dataclass(frozen=True)
class Pairs:
    first: np.ndarray
    second: np.ndarray
    distance: np.ndarray
    share: np.ndarray  # of an ordinary distance
    stands_out: np.ndarray  # closer than chance brings neighbours

    def where(self, mask: np.ndarray) -> "Pairs":
        return Pairs(*(column[mask] for column in vars(self).values()))


class Found(NamedTuple):
    group: np.ndarray  # a number for each image
    copies: Pairs  # versions of one photo, in any classes


def with_near_copies_grouped(inputs: TrainingInputs, describe: Describe | None) -> TrainingInputs:
    """Near copies share a group, and so stay on one side of every split. Without a pretrained
    backbone to `describe` the images, their thumbnails do."""
    if not inputs.options.near_copies:
        return inputs
    sets = [images for images in (inputs.images, inputs.validation) if images]
    labels = np.concatenate([images.labels for images in sets])
    described = torch.cat([(describe or _thumbnails)(images) for images in sets]).to(inputs.device)
    group, copies = search(described, labels)

    count = len(inputs.images)
    is_in_train = copies.second < count
    is_conflict = labels[copies.first] != labels[copies.second]
    _warn_across_classes(inputs.images, copies.where(is_in_train & is_conflict))
    images = grouped(inputs.images, group[:count])
    leaked = copies.where(~is_in_train & (copies.first < count) & ~is_conflict).first
    images = _without(images, leaked)
    validation = inputs.validation and grouped(inputs.validation, group[count:])

    sizes = np.bincount(group[:count])
    found = int(sizes[sizes > 1].sum())
    if found:
        say(
            f"{found:,} images are near copies or shots of one scene, in {(sizes > 1).sum():,} "
            "groups. Each group stays on one side of every split."
        )
    return replace(inputs, images=images, validation=validation, near_copies=found)


def with_copies_grouped(images: DecodedImages, features: Tensor | None) -> DecodedImages:
    """For one labelled set: by a pretrained backbone's features, or else by thumbnails."""
    described = _thumbnails(images) if features is None else features
    return grouped(images, search(described, images.labels).group)


def search(described: Tensor, labels: np.ndarray) -> Found:
    """In images x features, or in thumbnails, which are images x 3 x 8 x 8."""
    if described.ndim == 2:
        points = normalize(described - described.mean(dim=0))[:, None]
        pairs, limit = close_pairs(points, labels), RELATED
    else:
        points = _mirrored_too(described)
        pairs, limit = close_pairs(points, None), ALIKE
    copies = pairs.where((pairs.share < COPIED) & pairs.stands_out)
    pairs = pairs.where(labels[pairs.first] == labels[pairs.second])
    group = groups_of(points, labels, pairs.where(pairs.share < limit))
    if described.ndim == 2:
        is_in_burst = np.bincount(group)[group] >= _LEAST_BURST
        is_joined = (pairs.share < limit) | is_in_burst[pairs.first] | is_in_burst[pairs.second]
        group = groups_of(points, labels, pairs.where(is_joined))
    return Found(group, copies)


def close_pairs(points: Tensor, labels: np.ndarray | None) -> Pairs:
    """Each image with its nearest others, the earlier one first. `points` are images x versions x
    features. An ordinary distance is the class's median, or without labels the 12th least."""
    found = []
    medians = None if labels is None else _class_medians(points, labels)[labels]
    for rows in _blocks(points):
        distances = _distances(points[rows]).fill_diagonal_(torch.inf)
        nearest = distances.topk(min(_NEIGHBOURS, len(rows) - 1), largest=False)
        distance, others = nearest.values.cpu().numpy(), nearest.indices.cpu().numpy()
        usual = distance[:, -1]
        if labels is not None and medians is not None:
            to_others = _distance_to_other_classes(distances, labels[rows])
            usual = np.minimum(medians[rows], to_others * _CLOSER_THAN_OTHER_CLASSES / RELATED)
        share = distance / np.minimum(usual[:, None], usual[others]).clip(min=1e-6)
        own, rank = np.nonzero(share < BESIDE_BURST)
        ends = np.sort([rows[own], rows[others[own, rank]]], axis=0)
        stands_out = distance <= _reach_of_chance(distance)[:, None]
        found.append((*ends, distance[own, rank], share[own, rank], stands_out[own, rank]))
    pairs = Pairs(*map(np.concatenate, zip(*found, strict=True)))
    return pairs.where(np.unique(pairs.first * len(points) + pairs.second, return_index=True)[1])


def _distance_to_other_classes(distances: Tensor, labels: np.ndarray) -> np.ndarray:
    """To the fourth nearest, since the first few may be the image's own copies, misfiled."""
    classes = torch.from_numpy(labels).to(distances.device)
    to_others = distances.masked_fill(classes[:, None] == classes, torch.inf)
    return to_others.kthvalue(min(4, len(labels))).values.cpu().numpy()


def _reach_of_chance(nearest: np.ndarray) -> np.ndarray:
    """For each image, the distance within which about one in a hundred has a neighbour by chance.

    Where images vary in few ways, many are close by chance. The sorted distances tell: going from
    the 12th neighbour's to the 6th's halves the chance, and ten such steps leave 12 in 1,024.
    """
    halving = np.median(nearest[:, nearest.shape[1] // 2 - 1] / nearest[:, -1].clip(min=1e-9))
    return (nearest[:, -1] * halving**10).clip(min=1e-5)


def groups_of(points: Tensor, labels: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Images that pairs connect. A group that takes up much of its class is a look that the class
    has, not a burst: it is cut again, by its own spread."""
    most = np.maximum(_ALWAYS_SMALL, _LARGEST_SHARE_OF_CLASS * np.bincount(labels))
    while True:
        edges = np.ones(len(pairs.first)), (pairs.first, pairs.second)
        group = connected_components(coo_array(edges, shape=(len(labels),) * 2), directed=False)[1]
        too_large = np.unique(group[np.bincount(group)[group] > most[labels]])
        if not len(too_large):
            return group
        for index in too_large:
            is_inside = group[pairs.first] == index
            spread = _median_distance(points, np.flatnonzero(group == index))
            limit = min(RELATED * spread, 0.8 * pairs.distance[is_inside].max())
            pairs = pairs.where(~is_inside | (pairs.distance < limit))


def _blocks(points: Tensor) -> Iterator[np.ndarray]:
    """Rows to compare with each other. A large set is halved at random until the halves are small,
    several times over: close images seldom part every time, and the work stays near linear."""
    middles, random = points.mean(dim=1), np.random.default_rng(0)
    waiting = [np.arange(len(points))] * (1 if len(points) <= 2 * _LARGEST_BLOCK else _CUTS)
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _LARGEST_BLOCK or len(points) <= 2 * _LARGEST_BLOCK:
            yield rows
            continue
        one, other = random.choice(rows, 2, replace=False)
        along = (middles[rows] @ (middles[one] - middles[other])).cpu().numpy()
        waiting += np.array_split(rows[np.argsort(along, kind="stable")], 2)


def _distances(points: Tensor) -> Tensor:
    likeness = torch.stack([points[:, 0] @ version.T for version in points.unbind(dim=1)])
    return (1 - likeness.amax(dim=0)).clamp(min=0)


def _median_distance(points: Tensor, rows: np.ndarray) -> float:
    sample = rows[:: -(-len(rows) // _MOST_SAMPLED)]
    return float(_distances(points[sample]).fill_diagonal_(torch.nan).nanmedian())


def _class_medians(points: Tensor, labels: np.ndarray) -> np.ndarray:
    """A class of a few images may be one photo's copies, so it takes the others' median."""
    medians, counts = np.ones(labels.max() + 1), np.bincount(labels)
    measured = np.flatnonzero(counts > _ALWAYS_SMALL)
    if len(measured):
        found = [_median_distance(points, np.flatnonzero(labels == label)) for label in measured]
        medians[:], medians[measured] = np.median(found), found
    return medians


def _thumbnails(images: DecodedImages) -> Tensor:
    """Without each image's own tint and contrast."""
    batches = (torch.from_numpy(one).permute(0, 3, 1, 2).float() for one in images.batches(64))
    (small,) = joined(([adaptive_avg_pool2d(one, _THUMBNAIL)] for one in batches), len(images))
    untinted = small - small.mean(dim=(2, 3), keepdim=True)
    return normalize(untinted.flatten(1)).view(small.shape)


def _mirrored_too(thumbnails: Tensor) -> Tensor:
    both = torch.stack([thumbnails, thumbnails.flip(3)], dim=1).flatten(2)
    return normalize(both - both.mean(dim=(0, 1)), dim=2)


def grouped(images: DecodedImages, group: np.ndarray) -> DecodedImages:
    names = splits.units(images, group).astype(str).astype(object)
    return replace(images, dataset=replace(images.dataset, groups=names))


def _without(images: DecodedImages, leaked: np.ndarray) -> DecodedImages:
    """Training images with a near copy in val/ are left out, unless that would empty a class."""
    if not len(leaked):
        return images
    is_kept = ~np.isin(np.arange(len(images)), leaked)
    is_kept |= ~np.isin(images.labels, images.labels[is_kept])
    warn(
        f"{len(set(leaked)):,} training images have a near copy in val/, such as "
        f"{images.dataset.path(leaked[0])}. {(~is_kept).sum():,} of them are left out."
    )
    return images.subset(np.flatnonzero(is_kept))


def _warn_across_classes(images: DecodedImages, pairs: Pairs) -> None:
    if len(pairs.first):
        closest, path = pairs.share.argmin(), images.dataset.path
        warn(
            f"{len(pairs.first):,} pairs of near copies are in different classes, such as "
            f"{path(pairs.first[closest])} and {path(pairs.second[closest])}. Check their labels."
        )
