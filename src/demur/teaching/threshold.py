"""Setting the threshold again after a lesson, without undoing an earlier calibration."""

import numpy as np
from scipy.stats import hypergeom

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.calibration.conformal import images_needed
from demur.datasets.store import DecodedImages
from demur.fitting.threshold import calibration_on
from demur.model.rule import DecisionRule, Evidence
from demur.model.seen import OUTLIER
from demur.model.state import ModelState
from demur.model.training_features import FITTED, TrainingFeatures

_CHANCE = 0.01  # how seldom images that score alike may seem not to


def calibrating_rows(table: TrainingFeatures, state: ModelState) -> np.ndarray:
    """A mask. Images that were held out to set the threshold go on setting it, beside the taught
    ones, for which they cannot speak. Without enough of them, all known images do."""
    is_known, is_held_out = table.labels != OUTLIER, table.roles != FITTED
    rows = is_known & (is_held_out | (table.rounds > 0))
    confidence = state.calibration.confidence
    counted = np.unique((table.duplicates if confidence is None else table.groups)[is_held_out])
    return rows if len(counted) >= images_needed(state.false_alarm, confidence) else is_known


def calibrated_as(
    state: ModelState,
    rule: DecisionRule,
    evidence: Evidence,
    images: DecodedImages,
    table: TrainingFeatures,
) -> DecisionRule:
    """With the old model's kind of threshold. `table` has a row for each of the images."""
    old, scored = state.calibration, evidence.less(rule.class_offsets)
    calibration = calibration_on(scored, images, state.false_alarm, old.per_class, old.confidence)
    try:
        calibration.check(state.false_alarm, images.dataset.classes)
    except DemurError as error:
        raise DemurError(
            f"The threshold cannot be set again, so teach more images at once. {error}"
        ) from error
    rule, is_held_out = rule.changed(calibration=calibration), table.roles != FITTED
    if is_held_out.any() and (table.is_fitted & (table.rounds == 0)).any():
        _check_stand_ins(rule.decide(evidence).unknown, is_held_out)
    return rule


def _check_stand_ins(is_flagged: np.ndarray, is_held_out: np.ndarray) -> None:
    """Training images may stand in only if the held-out images that are left score like them."""
    count, flagged = is_held_out.sum(), is_flagged[is_held_out].sum()
    left = f"Only {count:,} of the images that set the threshold are left"
    if hypergeom.sf(flagged - 1, len(is_flagged), is_flagged.sum(), count) <= _CHANCE:
        raise DemurError(
            f"{left}, and with a threshold from the training images, {flagged:,} of them "
            "would be called unknown. First run `demur calibrate` on more such images, of "
            "classes that stay, and not on those that you teach."
        )
    say(f"{left}, so the training images set it too.")
