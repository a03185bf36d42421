"""Which unlabelled points stand out together, and which of those are one kind."""

import numpy as np

from demur.analysis.review.pool import Pool
from demur.features.neighbours import Nearest, nearest, nearest_within

LEAST_IN_GROUP = 3
_NEIGHBOURS = 6
_OWN_SHARE, _ROUNDS = 0.3, 2
_MOST_CLUSTERED = 2000
_REACH_OF_SPREAD = 1.0
_PLAIN_SILHOUETTE, _LEAST_IN_CLUSTER, _MOST_CLUSTERS = 0.35, 5, 12
_LEAST_WEIGHT = 20  # more than a handful of false alarms has
_LEAST_MEAN_SCORE = 1.0  # below it, the groups of the training parts were other scenes of a class


def ranks_among_known(pool: Pool) -> np.ndarray:
    """For every point, the share of known points with as much evidence of being new, the known
    ones weighted to the unlabelled ones' mix of classes."""
    evidence, strata, size = _evidence(pool), pool.strata, pool.size
    in_unlabelled, in_known = (
        np.bincount(side, minlength=strata.max() + 1) for side in np.split(strata, [size])
    )
    order = np.argsort(-evidence[size:], kind="stable")
    weights = (in_unlabelled / in_known.clip(min=1))[strata[size:]][order]
    typical = np.square(weights).sum() / weights.sum()
    above = np.append(0, np.cumsum(weights))[
        np.searchsorted(-evidence[size:][order], -evidence, "right")
    ]
    return (above + typical) / (weights.sum() + typical)


def _evidence(pool: Pool) -> np.ndarray:
    """A new kind's images score high, lie nearer to each other than to known images, and have
    neighbours that do the same. Known points are measured alike, to set the scale."""
    unlabelled, known = np.split(pool.points, [pool.size])
    count = min(_NEIGHBOURS, len(unlabelled) - 1, len(known) - 1)
    if count < 1:
        return pool.scores
    in_unlabelled = _joined(nearest_within(unlabelled, count), nearest(known, unlabelled, count))
    in_known = _joined(
        nearest(unlabelled, known, count), nearest(known, known, count, are_same=True)
    )
    to_known, to_unlabelled = (
        one.distances.mean(axis=1) + 1e-4 for one in (in_known, in_unlabelled)
    )
    crowding = np.log(to_known / to_unlabelled)
    for stratum in np.unique(pool.strata):
        rows = np.flatnonzero(pool.strata == stratum)
        crowding[rows] -= np.median(crowding[rows[rows >= pool.size]])
    crowding /= max(crowding[pool.size :].std(), 1e-6)
    own = smoothed = 2 * pool.scores + crowding.clip(-5, 5)
    for _ in range(_ROUNDS):
        smoothed = _OWN_SHARE * own + (1 - _OWN_SHARE) * smoothed[in_unlabelled.rows].mean(axis=1)
    return smoothed


def _joined(first: Nearest, second: Nearest) -> Nearest:
    return Nearest(*map(np.concatenate, zip(first, second, strict=True)))


def kinds(pool: Pool, flagged: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """Groups of the flagged points, each no looser than a known class. The likeliest new kind
    comes first, and in each group its most typical point."""
    from sklearn.cluster import AgglomerativeClustering

    if len(flagged) < LEAST_IN_GROUP:
        return []
    sample = pool.points[flagged[:: -(-len(flagged) // _MOST_CLUSTERED)]].astype(np.float32)
    clustering = AgglomerativeClustering(
        None,
        metric="precomputed",
        linkage="average",
        distance_threshold=max(_REACH_OF_SPREAD * pool.class_spread, 1e-6),
    )
    distances = (1 - sample @ sample.T).clip(min=0)
    np.fill_diagonal(distances, 0)
    labels = clustering.fit_predict(distances)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        labels[rows] = labels.max() + 1 + _clear_clusters(distances[np.ix_(rows, rows)])
    labels = labels[nearest(pool.points[flagged], sample, 1).rows[:, 0]]
    groups = [
        flagged[labels == label] for label in np.flatnonzero(np.bincount(labels) >= LEAST_IN_GROUP)
    ]
    groups = [rows for rows in groups if pool.scores[rows].mean() >= _LEAST_MEAN_SCORE]
    # Each point counts by how far it is past chance, so a large group of near misses comes late.
    weight = pool.scores[: pool.size].clip(min=0) - np.log(ranks[: pool.size]) - 2
    groups.sort(key=lambda rows: -weight[rows].sum())
    groups[1:] = [rows for rows in groups[1:] if weight[rows].sum() >= _LEAST_WEIGHT]
    return [_typical_first(pool.points, rows) for rows in groups]


def _clear_clusters(distances: np.ndarray) -> np.ndarray:
    """Foreign kinds can all lie nearer to each other than a known class is wide. So a group is cut
    again where it falls apart plainly, by its silhouette."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform
    from sklearn.metrics import silhouette_score

    best, clusters = _PLAIN_SILHOUETTE, np.zeros(len(distances), int)
    if (most := min(_MOST_CLUSTERS, len(distances) // _LEAST_IN_CLUSTER)) < 2:
        return clusters
    tree = linkage(np.sqrt(squareform(distances, checks=False)), "ward")
    for count in range(2, most + 3):
        cut = fcluster(tree, count, "maxclust") - 1
        sizes = np.bincount(cut)
        is_cluster = sizes >= _LEAST_IN_CLUSTER  # a stray or two may fall off beside the clusters
        if is_cluster.sum() >= 2 and (sizes[~is_cluster] < LEAST_IN_GROUP).all():
            silhouette = silhouette_score(distances, cut, metric="precomputed")
            if silhouette > best:
                best, clusters = silhouette, cut
    return clusters


def _typical_first(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    middle = points[rows].mean(axis=0, dtype=np.float32)
    return rows[np.argsort(-(points[rows] @ middle), kind="stable")]
