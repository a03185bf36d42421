"""How far each of a bank's images may vouch for a patch. docs/results.md says how the numbers
were chosen."""

import numpy as np
import torch
from torch import Tensor

VOID, COUNTED = 2, 6  # of the votes that a patch's nearest images cast, in this order
SUSPECT, USUAL, TAUGHT = 1, 4, VOID + COUNTED  # an image's votes
_LONELIEST_SHARE, _COMPANIONS = 0.2, 3
_LEAST_UNSUSPECTED = 50  # among fewer images, many a good look is in one alone


def of_images(apart: Tensor, is_taught: np.ndarray) -> Tensor:
    """From how far each of their patches is `apart` from the nearest other images.

    Those with the loneliest patches may show a fault, so it takes several of them to vouch for a
    patch. Of one that was taught, the user has said that it does not, so it vouches alone.
    """
    loneliness = apart[:, :_COMPANIONS].mean(dim=1).view(len(is_taught), -1).amax(dim=1)
    loneliest = loneliness.topk(int(_LONELIEST_SHARE * len(loneliness))).indices
    votes = torch.full_like(loneliness, USUAL)
    votes[loneliest[: max(0, len(votes) - _LEAST_UNSUSPECTED)]] = SUSPECT
    votes[loneliest[loneliest.new_tensor(is_taught, dtype=torch.bool)[loneliest]]] = TAUGHT
    return votes
