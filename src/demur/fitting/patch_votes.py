"""How far each of a bank's images may vouch for a patch. docs/results.md says how the numbers
were chosen."""

import numpy as np
import torch
from torch import Tensor

VOID, COUNTED = 2, 6  # of the votes that a patch's nearest images cast, in this order
SUSPECT, USUAL, TAUGHT = 1, 4, VOID + COUNTED  # an image's votes
_MOST_OF_SUSPECTS = 25  # votes of them all, since a larger set repeats each fault more often
_LONELIEST_SHARE, _COMPANIONS = 0.25, 6
_LEAST_UNSUSPECTED = 50  # among fewer images, many a good look is in one alone


def of_images(apart: Tensor, worst: int, rounds: np.ndarray) -> Tensor:
    """From how far each of their patches is `apart` from the nearest other images, and the round
    of teaching that brought them. As in a score, the `worst` patches stand for an image.

    Those with the loneliest patches may show a fault, so it takes several of them to vouch for a
    patch. But a round that is mostly such images corrects false alarms: the user chose them for
    their looks, so each vouches alone.
    """
    of_patches = apart[:, :_COMPANIONS].mean(dim=1).view(len(rounds), -1)
    loneliness = of_patches.sort(descending=True).values[:, :worst].mean(dim=1)
    loneliest = loneliness.topk(int(_LONELIEST_SHARE * len(loneliness))).indices
    votes = torch.full_like(loneliness, USUAL)
    suspects = loneliest[: max(0, len(votes) - _LEAST_UNSUSPECTED)]
    votes[suspects] = SUSPECT / max(1, len(suspects) / _MOST_OF_SUSPECTS)
    its_round = rounds[loneliest.cpu().numpy(), None]
    corrects = 2 * (its_round == its_round.T).sum(axis=1) > (its_round == rounds).sum(axis=1)
    votes[loneliest[torch.from_numpy(corrects & (its_round[:, 0] > 0))]] = TAUGHT
    return votes
