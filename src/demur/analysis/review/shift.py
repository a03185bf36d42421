"""Are these the known classes in another look, or something else?"""

import numpy as np

from demur.analysis.review.pool import Images, Pool
from demur.model.reference import HeldOut

# Tuned on tinted training parts and PACS domains, against sets that hold a left-out class alone.
_RAISED, _HIGH = 0.5, 1.0  # a median score and one image's, in the known scores' deviations
_STILL_APART, _IF_WIDESPREAD, _WIDESPREAD = 0.25, 0.15, 2 / 3


def shifted_classes(pool: Pool, unlabelled: Images, known: HeldOut) -> list[int]:
    """None, unless the set as a whole has shifted. New kinds arrive beside ordinary images;
    another camera leaves few, and the classes still differ from each other as they did."""
    scores, guesses = pool.scores[: pool.size], pool.guesses[: pool.size]
    present, classes = np.unique(guesses), np.unique(known.guesses)
    raised = [label for label in present.tolist() if np.median(scores[guesses == label]) >= _RAISED]
    if np.median(scores) < _RAISED or 2 * len(raised) <= len(present):
        return []
    least = _IF_WIDESPREAD if len(raised) > _WIDESPREAD * len(classes) else _STILL_APART
    # Ordinary images keep their classes apart anyway, and say nothing about the rest.
    is_high = scores[pool.point_of] >= min(_HIGH, np.median(scores))
    high = Images(*(column[is_high] for column in unlabelled))
    return raised if len(classes) == 1 or separation_kept(high, known) >= least else []


def is_another_look(unlabelled: Images, rows: np.ndarray, known: HeldOut) -> bool:
    """Whether a group holds several known classes that share a light or a background."""
    return separation_kept(Images(*(column[rows] for column in unlabelled)), known) >= _STILL_APART


def separation_kept(unlabelled: Images, known: HeldOut) -> float:
    """How far images lie from their set's centre towards their best guess's known centre, as a
    share of how far known images do. It is near 1 for the known classes, however far they have all
    moved, and near 0 for one new kind, whose guesses are arbitrary."""
    classes = np.unique(known.guesses)
    centres = np.stack(
        [known.features[known.guesses == label].mean(axis=0, dtype=np.float32) for label in classes]
    )

    def separation(images: Images | HeldOut) -> float:
        members = [images.features[images.guesses == label] for label in classes]
        shares = np.array(list(map(len, members))) / len(images.guesses)
        sums = np.stack([rows.sum(axis=0, dtype=np.float32) for rows in members])
        middle = shares @ centres / max(shares.sum(), 1e-12)
        return float((sums * (centres - middle)).sum() / len(images.guesses))

    return separation(unlabelled) / max(separation(known), 1e-12)
