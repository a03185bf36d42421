"""Near copies: images so alike that one, held out, would only be vouched for by the other.

Two images are near copies when their distance is a small share of an ordinary distance, and smaller
than chance would make it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from demur.features.neighbours import Metric, Nearest, as_points, blocks, cosine, nearest_within

# Distances are cosine distances from the mean image, as shares of an ordinary distance.
RELATED = 0.4  # of the class's median: shots of one scene, in a pretrained backbone's features
BESIDE_GROUP = 0.5  # the same, where one of the two is in a group, whose shots drift apart
COPIED = 0.2  # versions of one photo
ALIKE = 0.25  # thumbnails, which show copies but not other shots of a scene
_CLOSER_THAN_OTHER_CLASSES = 0.7  # or what two images share is a style, as sketches do
NEIGHBOURS = 12
_LEAST_IN_GROUP = 3
_LARGEST_SHARE_OF_CLASS, _ALWAYS_SMALL = 1 / 3, 8
_THUMBNAIL = 8
_MOST_SAMPLED, _MOST_AT_ONCE = 200, 2000


@dataclass(frozen=True)
class Pairs:
    first: np.ndarray
    second: np.ndarray
    distance: np.ndarray
    share: np.ndarray  # of an ordinary distance
    stands_out: np.ndarray  # closer than chance brings neighbours
    cluster: np.ndarray  # the size of a cluster around both that lies far from all others, or inf

    def where(self, mask: np.ndarray) -> "Pairs":
        return Pairs(*(column[mask] for column in vars(self).values()))


class Found(NamedTuple):
    group: np.ndarray  # a number for each image, shared by those that may be near copies
    sure_group: np.ndarray  # shared by those that chance cannot have brought so close
    copies: Pairs  # versions of one photo, in any classes


def search(described: Tensor, labels: np.ndarray) -> Found:
    """In images x features, or in thumbnails, which are images x 3 x 8 x 8."""
    if len(labels) < 2:
        alone, none = np.arange(len(labels)), np.zeros(0, int)
        return Found(alone, alone, Pairs(*[none] * 6))
    if described.ndim == 2:
        points = _centred(described)
        pairs, limit = close_pairs(points, labels), RELATED
    else:
        points = _mirrored_too(described)
        pairs, limit = close_pairs(points, None), ALIKE
    copies = pairs.where((pairs.share < COPIED) & pairs.stands_out)
    pairs = pairs.where(labels[pairs.first] == labels[pairs.second])
    group = groups_of(points, labels, pairs.where(pairs.share < limit))
    if described.ndim == 2:
        is_in_group = np.bincount(group)[group] >= _LEAST_IN_GROUP
        is_joined = (pairs.share < limit) | is_in_group[pairs.first] | is_in_group[pairs.second]
        group = groups_of(points, labels, pairs.where(is_joined))
    # A small class is such a cluster itself.
    is_isolated = pairs.cluster <= np.bincount(labels)[labels[pairs.first]] / 2
    is_sure = (group[pairs.first] == group[pairs.second]) & (pairs.stands_out | is_isolated)
    # In a small class all neighbours stand out from the other classes, so its own spread decides.
    own = labels[pairs.first]
    for label in np.unique(own[is_sure & (np.bincount(labels)[own] <= NEIGHBOURS)]):
        spread = _median_distance(points, np.flatnonzero(labels == label))
        is_sure &= (own != label) | (pairs.distance < COPIED * spread)
    sure = connected(pairs.first[is_sure], pairs.second[is_sure], len(labels))
    return Found(group, sure, copies)


def without_chains(features: Tensor, labels: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Only the groups that are close throughout, not just link by link."""
    points = _centred(features)
    medians, tight = _class_medians(points, labels), np.arange(len(labels))
    for rows in members(group):
        if len(rows) > 1 and _median_distance(points, rows) < RELATED * medians[labels[rows[0]]]:
            tight[rows] = rows[0]
    return tight


def close_pairs(points: Tensor, labels: np.ndarray | None) -> Pairs:
    """Each image with its nearest others, the earlier one first. `points` are images x versions x
    features. An ordinary distance is the class's median, or without labels the 12th least."""
    found = []
    medians = None if labels is None else _class_medians(points, labels)[labels]
    for rows in blocks(points.mean(dim=1)):
        distances = _distances(points[rows]).fill_diagonal_(torch.inf)
        others, distance = Nearest.of(distances, min(NEIGHBOURS, len(rows) - 1))
        usual = distance[:, -1]
        if labels is not None and medians is not None:
            to_others = _distance_to_other_classes(distances, labels[rows])
            usual = np.minimum(medians[rows], to_others * _CLOSER_THAN_OTHER_CLASSES / RELATED)
        share = distance / np.minimum(usual[:, None], usual[others]).clip(min=1e-6)
        own, rank = np.nonzero(share < BESIDE_GROUP)
        ends = np.sort([rows[own], rows[others[own, rank]]], axis=0)
        stands_out = distance <= reach_of_chance(distance, distance)[:, None]
        columns = distance, share, stands_out, _cluster_sizes(distance)
        found.append((*ends, *(column[own, rank] for column in columns)))
    pairs = Pairs(*map(np.concatenate, zip(*found, strict=True)))
    return pairs.where(np.unique(pairs.first * len(points) + pairs.second, return_index=True)[1])


def _distance_to_other_classes(distances: Tensor, labels: np.ndarray) -> np.ndarray:
    """To the fourth nearest, since the first few may be the image's own copies, misfiled."""
    classes = torch.from_numpy(labels).to(distances.device)
    to_others = distances.masked_fill(classes[:, None] == classes, torch.inf)
    return to_others.kthvalue(min(4, len(labels))).values.cpu().numpy()


def reach_of_chance(nearest: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """For each image, the distance within which about one in a hundred has a neighbour by chance.

    Where images vary in few ways, many are close by chance. The sorted distances of `usual` images
    tell: going from the 12th neighbour's to the 6th's halves the chance, and ten such steps leave
    12 in 1,024.
    """
    halving = np.median(usual[:, usual.shape[1] // 2 - 1] / usual[:, -1].clip(min=1e-9))
    return (nearest[:, -1] * halving**10).clip(min=1e-5)


def _cluster_sizes(nearest: np.ndarray) -> np.ndarray:
    """Groups of six or more hide from `reach_of_chance`, whose sixth neighbour is then a copy. They
    show by a jump in the sorted distances, which chance gives under once in 300."""
    is_gap = np.zeros(nearest.shape, bool)
    is_gap[:, 4:-1] = nearest[:, 4:-1] < 0.1 * nearest[:, 5:]
    sizes = np.where(is_gap, np.arange(nearest.shape[1]) + 2, np.inf)
    return np.minimum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]


def groups_of(points: Tensor, labels: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Images that pairs connect. A look is cut again, by its own spread."""
    while True:
        group = connected(pairs.first, pairs.second, len(labels))
        too_large = np.unique(group[is_look(group, labels)])
        if not len(too_large):
            return group
        for index in too_large:
            is_inside = group[pairs.first] == index
            spread = _median_distance(points, np.flatnonzero(group == index))
            limit = min(RELATED * spread, 0.8 * pairs.distance[is_inside].max())
            pairs = pairs.where(~is_inside | (pairs.distance < limit))


def is_look(group: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each image: a group that takes up much of its class is a look that the class has, not one
    scene. Holding it out would leave the class hardly known."""
    most = np.maximum(_ALWAYS_SMALL, _LARGEST_SHARE_OF_CLASS * np.bincount(labels))
    return np.bincount(group)[group] > most[labels]


def groups_within(
    points: np.ndarray, reach: float | np.ndarray, metric: Metric = cosine
) -> np.ndarray:
    """Where other images have shown what distance is ordinary: a number for each image, shared by
    those within `reach`, in the order of their first."""
    near = nearest_within(points, NEIGHBOURS + 4, metric)
    reach = np.broadcast_to(reach, len(points))
    first, rank = np.nonzero(near.distances <= reach[:, None])
    chain, leader = connected(first, near.rows[first, rank], len(points)), np.arange(len(points))
    # In a dense set, close pairs chain right across a class. A group stays near its first image.
    for chained in members(chain):
        for start in range(0, len(chained) - 1, _MOST_AT_ONCE):
            rows = chained[start : start + _MOST_AT_ONCE]
            own, is_free = as_points(points[rows]), np.ones(len(rows), bool)
            for place, is_near in enumerate(metric(own, own).numpy() <= 2 * reach[rows, None]):
                if is_free[place]:
                    leader[rows[is_near & is_free]] = rows[place]
                    is_free &= ~is_near
    return np.unique(leader, return_inverse=True)[1]


def connected(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` images, shared by those that the pairs connect."""
    # Imported here, since it would add a tenth to the time of `predict`'s first answer.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def merged(*groupings: np.ndarray) -> np.ndarray:
    """A number for each image, shared by those that share a value in any of the groupings."""
    found = (np.unique(one, return_index=True, return_inverse=True) for one in groupings)
    partners, count = [first[inverse] for _, first, inverse in found], len(groupings[0])
    return connected(np.tile(np.arange(count), len(partners)), np.concatenate(partners), count)


def members(group: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])


def _centred(features: Tensor) -> Tensor:
    return normalize(features - features.mean(dim=0))[:, None]


def _distances(points: Tensor) -> Tensor:
    return torch.stack([cosine(points[:, 0], one) for one in points.unbind(dim=1)]).amin(dim=0)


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


def thumbnails(pixels: np.ndarray) -> Tensor:
    """Of a batch, without each image's own tint and contrast."""
    small = adaptive_avg_pool2d(torch.tensor(pixels).permute(0, 3, 1, 2).float(), _THUMBNAIL)
    untinted = small - small.mean(dim=(2, 3), keepdim=True)
    return normalize(untinted.flatten(1)).view(small.shape)


def _mirrored_too(small: Tensor) -> Tensor:
    both = torch.stack([small, small.flip(3)], dim=1).flatten(2)
    return normalize(both - both.mean(dim=(0, 1)), dim=2)
