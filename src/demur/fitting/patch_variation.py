"""How good patches differ from their nearest in other good images, which is no fault."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from demur.base.concat import joined
from demur.base.products import dot_products
from demur.scores.patch_search import ROWS_AT_ONCE

MOST_COPIES, _COPIED = 12, 0.7  # a near copy is within this share of that neighbour's distance
_FOLDS = 5


class Variation:
    """Of a bank with equally many patches of every image. `groups` has a number for each image.

    Light, grain and pose move a patch along a few directions, and often further than a fault moves
    it along the others. Whitening the patches themselves would also erase what tells places apart.
    """

    def __init__(self, bank: Tensor, groups: np.ndarray, near_copies: bool) -> None:
        each = len(bank) // len(groups)
        (partners,) = joined(_partners(bank, each, near_copies), len(bank))
        self.differences, self.fold_of_image = bank - bank[partners], _folds(groups)
        folds = torch.from_numpy(self.fold_of_image.repeat(each)).to(bank.device)
        self.folds = torch.stack([folds, folds[partners]])  # of both ends of each difference

    def metric(self, without_fold: int = -1) -> Tensor:
        """The matrix that whitens the differences. It also excuses whatever is particular to the
        images that shaped it, so those are scored under a metric without their fold."""
        differences = self.differences[(self.folds != without_fold).all(dim=0)]
        scatter = differences.T @ differences
        ridge = scatter.diagonal().mean().clamp(min=1e-12)
        identity = torch.eye(len(scatter), device=scatter.device)
        factor = torch.linalg.cholesky(identity + scatter / ridge)
        return torch.linalg.solve_triangular(factor, identity, upper=False)


def copies_among(matches: Tensor, is_own: np.ndarray) -> np.ndarray:
    """Which of the bank's images are an image's near copies, from the likeness of the best
    (images, patches) matches between them. Another exposure of one part looks different as a
    whole, but each patch then has a close match."""
    apart = (1 - matches).mean(dim=1).clamp(min=0).cpu().numpy()
    usual = np.sort(np.where(is_own, np.inf, apart))[min(MOST_COPIES, np.sum(~is_own) // 4)]
    return ~is_own & (apart < _COPIED * usual)


def _folds(groups: np.ndarray) -> np.ndarray:
    """Stretches of whole groups, since files that follow each other often show one part."""
    _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
    before = np.searchsorted(np.sort(firsts[group]), firsts[group])
    return before * _FOLDS // len(groups)


def _partners(bank: Tensor, each: int, near_copies: bool) -> Iterator[list[Tensor]]:
    """Each patch's nearest on another part. A copy would show how shots differ, and not parts."""
    for likeness, is_own in likeness_to_others(bank, each):
        if near_copies:
            likeness[:, copies_among(likeness.amax(dim=2).T, is_own)] = -1
        yield [likeness.flatten(1).argmax(dim=1)]


def likeness_to_others(bank: Tensor, each: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Of each image in turn, as (patches, images, patches), and which image that is."""
    images, step = np.arange(len(bank) // each), each * max(1, ROWS_AT_ONCE // each)
    pieces = (dot_products(rows, bank) for rows in bank.split(step))
    blocks = (block for piece in pieces for block in piece.view(-1, each, len(images), each))
    for image, likeness in enumerate(blocks):
        likeness[:, image] = -1
        yield likeness, images == image
