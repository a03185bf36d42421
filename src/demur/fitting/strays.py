"""Defective parts among the good images. They would vouch for their like, and set the threshold."""

from collections.abc import Sequence

import numpy as np

from demur.base.messages import warn
from demur.base.text import counted, listing
from demur.datasets.store import DecodedImages
from demur.fitting.features import FeatureMemory
from demur.fitting.kept_features import table_of
from demur.fitting.patch_bank import PatchBank, Scored
from demur.model.training_features import TrainingFeatures
from demur.scores.detector import TestViews

_MOST_SHARE = 0.1  # a look that more of the images have is taken for a good one
_FENCE = 3
_MOST_NAMED = 20


def without_strays(
    memory: FeatureMemory, sets: Sequence[DecodedImages], views: TestViews
) -> tuple[PatchBank, dict[DecodedImages, Scored], list[DecodedImages]]:
    """A bank of the first set, how each set scores against it, and the images that both lack."""

    def scored_by_bank(sets: Sequence[DecodedImages]) -> tuple[PatchBank, list[Scored]]:
        bank = PatchBank.of(memory, sets[0], views)
        return bank, [bank.score(images) for images in sets]

    bank, scored = scored_by_bank(sets)
    scores = _among_the_rest(bank, sets, scored)
    rows = beyond_the_fence(scores)
    found = np.split(np.isin(np.arange(len(scores)), rows), np.cumsum(list(map(len, sets)))[:-1])
    pairs = list(zip(sets, found, strict=True))
    strays = [images.subset(row) for images, is_stray in pairs for row in np.argwhere(is_stray)]
    if strays:
        warn(
            f"Left out {counted(len(strays), 'image')} far unlike the other good ones: "
            f"{listing([one.dataset.path(0) for one in strays], _MOST_NAMED)}. If they are good, "
            "give them to `demur teach`."
        )
        sets = [images.subset(np.flatnonzero(~is_stray)) for images, is_stray in pairs]
        bank, scored = scored_by_bank(sets)
    return bank, dict(zip(sets, scored, strict=True)), strays


def beyond_the_fence(scores: np.ndarray) -> np.ndarray:
    """The fence rests on quantiles that so few strays cannot move far."""
    middle, high = np.quantile(scores, [0.5, 1 - 1.5 * _MOST_SHARE])
    highest = np.argsort(-scores, kind="stable")[: int(_MOST_SHARE * len(scores))]
    return highest[scores[highest] > high + _FENCE * (high - middle)]


def _among_the_rest(
    bank: PatchBank, sets: Sequence[DecodedImages], scored: Sequence[Scored]
) -> np.ndarray:
    """Each image's score against the bank without the images that score highest."""
    pairs = zip(sets, scored, strict=True)
    table = TrainingFeatures.joined([table_of(one, one.labels, of.vectors()) for one, of in pairs])
    first = bank.detector.worst_mean(scored[0].distances).cpu().numpy()
    suspects = np.argsort(-first, kind="stable")[: int(_MOST_SHARE * len(first))]
    lowest = float(scored[0].distances.min())
    distances = bank.score_kept(table, len(table), lowest, suspects.tolist())
    return bank.detector.worst_mean(distances).cpu().numpy()
