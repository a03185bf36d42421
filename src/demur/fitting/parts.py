"""Which of a patch bank's images show one part, and so count as one group."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.base.messages import warn
from demur.base.text import counted
from demur.calibration.conformal import images_needed
from demur.datasets.store import DecodedImages
from demur.features.near_duplicates import connected, merged
from demur.fitting.kept_features import without_pixels
from demur.model.training_features import TrainingFeatures


def parts_of(table: TrainingFeatures) -> np.ndarray:
    """A number for each row, shared by those that were scored without each other. Counted one by
    one, the shots of an odd part, or a rare variant that passes for such, would set the threshold
    by themselves."""
    row_of = {key: row for row, key in enumerate(table.keys)}
    copies = table.vectors["copies"].T
    ties = [row_of.get(key, row) for column in copies for row, key in enumerate(column)]
    rows = np.tile(np.arange(len(table)), len(copies))
    return merged(table.groups, connected(rows, np.array(ties), len(table)))


def by_part(
    table: TrainingFeatures, parts: np.ndarray, classes: Sequence[str], false_alarm: float
) -> DecodedImages:
    """The rows as images to set a threshold on."""
    count = len(np.unique(parts))
    if count < images_needed(false_alarm) <= len(np.unique(table.groups)):
        warn(
            f"The {len(table):,} images look like shots of only {counted(count, 'part')}, so the "
            "threshold allows for a part that is unlike them all. If they are different parts, of "
            "a few variants, train with --no-near-copies to catch more."
        )
    return without_pixels(replace(table, groups=parts), classes)
