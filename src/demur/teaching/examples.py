"""The examples that a taught model keeps."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from demur.datasets.store import DecodedImages
from demur.fitting.reference_set import MOST_EXAMPLES, examples_of, pictures_of
from demur.model.reference import Examples
from demur.model.training_features import spread_rows
from demur.teaching.lesson import Lesson


def examples_after(lesson: Lesson, describe: Callable[[DecodedImages], Tensor]) -> Examples:
    """The old ones that stay, and some of those taught."""
    old, new = lesson.state.examples, lesson.known
    assert old is not None
    sets = [replace(old, labels=lesson.renumbered[old.labels])]
    rows = np.flatnonzero(lesson.stays(old.keys, old.labels))
    if new:
        sets.append(examples_of(new, lambda some: describe(new.subset(some))))
        if old.pictures:
            sets[1] = replace(sets[1], pictures=pictures_of(new, lesson.state.preprocess))
        rows = np.append(rows, len(old.keys) + np.arange(len(sets[1].keys)))
    features, labels, keys = (
        np.concatenate([getattr(one, name) for one in sets])
        for name in ("features", "labels", "keys")
    )
    same = np.zeros_like(rows)
    rows = rows[spread_rows(keys[rows], labels[rows], same, same, MOST_EXAMPLES)]
    paths = [path for one in sets for path in one.paths or [""] * len(one.keys)]
    shown = [picture for one in sets for picture in one.pictures]
    lists = [paths[row] for row in rows], [shown[row] for row in rows if shown]
    return Examples(features[rows], labels[rows], keys[rows], *lists)
