"""Defective parts among the good images. They would vouch for their like, and set the threshold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from demur.base.messages import warn
from demur.base.text import counted, listing
from demur.calibration.dependence import effective_counts
from demur.datasets.store import DecodedImages
from demur.features.neighbours import nearest
from demur.fitting import patch_votes
from demur.fitting.features import FeatureMemory
from demur.fitting.kept_features import table_of
from demur.fitting.parts import parts_of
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
    descriptions = torch.cat([one.descriptions for one in scored.values()])
    is_stray = find_strays(bank, *_kept(scored), descriptions)
    if not is_stray.any():
        return bank, scored, []

    strays, kept = list[DecodedImages](), {}
    for images, own in zip(sets, np.split(is_stray, [len(sets[0])]), strict=False):
        strays += map(images.subset, np.argwhere(own))
        rest = np.flatnonzero(~own)
        kept[images.subset(rest)] = Scored(*(column[rest] for column in scored[images]))
    name_strays(*strays)
    bank = PatchBank.of(memory, next(iter(kept)), views, near_copies)
    table, usual = _kept(kept)
    distances = bank.score_kept(table, len(table), usual, bank.detector.votes)
    anew = zip(kept.items(), distances.split(list(map(len, kept))), strict=True)
    return bank, {images: one._replace(distances=new) for (images, one), new in anew}, strays


def find_strays(
    bank: PatchBank, table: TrainingFeatures, usual: float, descriptions: Tensor
) -> np.ndarray:
    """A mask of the table's last images, which have these `descriptions`."""
    # A defect's patches lie alone in the bank, and their wide spacing excuses all near them.
    # Spacing reaches more images than the votes' loneliness, so it shows like defects too.
    spacing = bank.detector.over_blocks(bank.detector.spacing)
    loneliest = spacing.view(len(bank.keys), -1).amax(dim=1)
    # The rest vote alike: outvoted good looks would score higher, and lift the fence.
    votes = torch.full_like(loneliest, patch_votes.USUAL)
    votes[loneliest.topk(int(_MOST_SHARE * len(loneliest))).indices] = 0
    distances = bank.score_kept(table, len(table), usual, votes)
    scores = bank.detector.worst_mean(distances).cpu().numpy()
    return past_either_fence(scores, parts_of(table), descriptions)


def past_either_fence(scores: np.ndarray, parts: np.ndarray, descriptions: Tensor) -> np.ndarray:
    """By images, the shots of a few odd parts hide a stray. By parts, strays may be too many."""
    looks = descriptions.chunk(2, dim=1)[0].cpu().numpy()
    by_image, by_part = np.ones(len(scores)), effective_counts(scores, parts)
    return are_strays(scores, by_image, looks) | are_strays(scores, by_part, looks)


def are_strays(scores: np.ndarray, weights: np.ndarray, looks: np.ndarray) -> np.ndarray:
    """Those far above the rest, by quantiles that so few cannot move far. Only the last images are
    judged, whose `looks` describe them as a whole: those of a rare variant are far more like each
    other than like the rest, or share one part's weight."""
    rising = np.argsort(scores, kind="stable")
    below = weights[rising].cumsum() - weights[rising]
    highest = rising[weights.sum() - below <= _MOST_SHARE * weights.sum()]
    judged = np.arange(len(scores))[-len(looks) :]
    is_highest = np.isin(judged, highest)
    if is_highest.all() or not is_highest.any():  # if all, the user chose them
        return np.zeros_like(is_highest)
    middle, high = np.interp([0.5, 1 - 1.5 * _MOST_SHARE], below / below[-1], scores[rising])
    to_its_like = nearest(looks, looks, _LEAST_VARIANT).distances[:, -1]
    is_variant = to_its_like < nearest(looks, looks[~is_highest], 1).distances[:, 0] / 2
    is_variant |= weights[judged] <= 1 / _LEAST_VARIANT
    return is_highest & ~is_variant & (scores[judged] > high + _FENCE * (high - middle))


def name_strays(*strays: DecodedImages) -> None:
    paths = [one.dataset.path(row) for one in strays for row in range(len(one))]
    warn(
        f"Left out {counted(len(paths), 'image')} far unlike the other good ones: "
        f"{listing(paths, _MOST_NAMED)}. If they are good, give them to `demur teach` by "
        "themselves."
    )


def _kept(scored: dict[DecodedImages, Scored]) -> tuple[TrainingFeatures, float]:
    """The images' worst patches, which are far quicker to score again, and the usual distance."""
    tables = [table_of(images, images.labels, one.vectors()) for images, one in scored.items()]
    return TrainingFeatures.joined(tables), float(next(iter(scored.values())).distances.median())
