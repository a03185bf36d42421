"""Defective parts among the good images. They would vouch for their like, and set the threshold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from demur.base.messages import warn
from demur.base.text import counted, listing
from demur.datasets.store import DecodedImages
from demur.features.neighbours import nearest
from demur.fitting import patch_votes
from demur.fitting.features import FeatureMemory
from demur.fitting.kept_features import table_of
from demur.fitting.patch_bank import PatchBank, Scored
from demur.model.training_features import TrainingFeatures
from demur.scores.detector import TestViews

_MOST_SHARE = 0.1  # a look that more of the images have is taken for a good one
_FENCE = 3  # as in the rule of Tukey for values that are far out
_LEAST_VARIANT = 5  # images
_MOST_NAMED = 20


def without_strays(
    memory: FeatureMemory, sets: Sequence[DecodedImages], views: TestViews, near_copies: bool
) -> tuple[PatchBank, dict[DecodedImages, Scored], list[DecodedImages]]:
    """A bank of the first set, how each set scores against it, and the images that both lack."""

    bank = PatchBank.of(memory, sets[0], views, near_copies)
    scored = {images: bank.score(images) for images in sets}
    # A defect's patches lie alone in the bank, and their wide spacing excuses all near them.
    # Spacing reaches more images than the votes' loneliness, so it shows like defects too.
    spacing = bank.detector.over_blocks(bank.detector.spacing)
    loneliest = spacing.view(len(sets[0]), -1).amax(dim=1)
    # The rest vote alike: outvoted good looks would score higher, and lift the fence.
    votes = torch.full_like(loneliest, patch_votes.USUAL)
    votes[loneliest.topk(int(_MOST_SHARE * len(loneliest))).indices] = 0
    among_the_rest = _again(bank, scored, votes)
    looks = torch.cat([one.descriptions for one in scored.values()]).chunk(2, dim=1)[0]
    is_stray = are_strays(
        bank.detector.worst_mean(among_the_rest).cpu().numpy(), looks.cpu().numpy()
    )
    if not is_stray.any():
        return bank, scored, []

    strays, kept = list[DecodedImages](), {}
    for images, own in zip(sets, np.split(is_stray, [len(sets[0])]), strict=False):
        strays += map(images.subset, np.argwhere(own))
        rest = np.flatnonzero(~own)
        kept[images.subset(rest)] = Scored(*(column[rest] for column in scored[images]))
    warn(
        f"Left out {counted(len(strays), 'image')} far unlike the other good ones: "
        f"{listing([one.dataset.path(0) for one in strays], _MOST_NAMED)}. If they are good, "
        "give them to `demur teach`."
    )
    bank = PatchBank.of(memory, next(iter(kept)), views, near_copies)
    distances = _again(bank, kept, bank.detector.votes)
    anew = zip(kept.items(), distances.split(list(map(len, kept))), strict=True)
    return bank, {images: one._replace(distances=new) for (images, one), new in anew}, strays


def are_strays(scores: np.ndarray, looks: np.ndarray) -> np.ndarray:
    """Those far above the rest, by quantiles that so few cannot move far. `looks` describe the
    images as a whole: those of a rare variant are far more like each other than like the rest."""
    middle, high = np.quantile(scores, [0.5, 1 - 1.5 * _MOST_SHARE])
    highest = np.argsort(-scores, kind="stable")[: int(_MOST_SHARE * len(scores))]
    is_highest = np.isin(np.arange(len(scores)), highest)
    to_its_like = nearest(looks, looks, _LEAST_VARIANT).distances[:, -1]
    is_variant = to_its_like < nearest(looks, looks[~is_highest], 1).distances[:, 0] / 2
    return is_highest & ~is_variant & (scores > high + _FENCE * (high - middle))


def _again(bank: PatchBank, scored: dict[DecodedImages, Scored], votes: Tensor) -> Tensor:
    """All the sets' distances, from their worst patches alone, which is far quicker."""
    tables = [table_of(images, images.labels, one.vectors()) for images, one in scored.items()]
    table, usual = TrainingFeatures.joined(tables), next(iter(scored.values())).distances.median()
    return bank.score_kept(table, len(table), float(usual), votes)
