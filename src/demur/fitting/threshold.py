"""From held-out known images' scores to the calibration that a rule ranks against."""

import numpy as np

from demur.calibration.conformal import Calibration, images_needed
from demur.calibration.dependence import effective_counts, rows_for_a_new_group
from demur.calibration.splits import counted_rows, independent_rows, units
from demur.datasets.store import DecodedImages
from demur.model.rule import Evidence


def calibration_on(
    evidence: Evidence,
    images: DecodedImages,
    false_alarm: float,
    per_class: bool = False,
    confidence: float | None = None,
) -> Calibration:
    rows = counted_rows(images) if confidence is None else independent_rows(images)
    scores, unit = evidence.scores.cpu().numpy(), units(images)
    pools = evidence.logits.argmax(dim=1).cpu().numpy()[rows] * per_class
    for pool in np.unique(pools):
        own = rows[pools == pool]
        weights = effective_counts(scores[own], unit[own])
        rows[pools == pool] = own[rows_for_a_new_group(scores[own], weights, false_alarm)]
    return evidence.rows(rows).calibration(per_class, confidence)


def too_few(images: DecodedImages, false_alarm: float) -> list[str]:
    """The classes with too few of these calibration images to show that they keep the rate."""
    classes, needed = images.dataset.classes, images_needed(false_alarm)
    counts = np.bincount(images.labels[counted_rows(images)], minlength=len(classes))
    return [name for name, count in zip(classes, counts, strict=True) if count < needed]
