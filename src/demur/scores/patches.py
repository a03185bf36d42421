"""How far each part of an image is from every part of known images (as in AnomalyDINO, Damm et
al. 2025, and PatchCore, Roth et al. 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from demur.augment.fixed_views import PLAIN
from demur.base.devices import exact_float32
from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews

WORST_SHARE = 0.01
NEIGHBOURS = 8
_PATCHES_AT_ONCE = 128  # of each image


def excess(likeness: Tensor, spacing: Tensor) -> Tensor:
    """How much farther each patch is from its nearest in the bank than those are from theirs.

    Good patches lie thinly where a part varies much, as at its edges. Plain distances would rank
    those above a faint crack in an even surface.
    """
    nearest = likeness.topk(min(NEIGHBOURS, len(spacing)), dim=-1)
    return (1 - nearest.values - spacing[nearest.indices]).mean(dim=-1)


def worst_mean(distances: Tensor) -> Tensor:
    """(N,), from (N, rows, columns)."""
    return _worst(distances).values.mean(dim=1)


def described(patches: Tensor, distances: Tensor) -> Tensor:
    """How an image looks as a whole, beside how its strangest places look."""
    flat = patches.flatten(1, 2)
    strangest = flat.take_along_dim(_worst(distances).indices[:, :, None], dim=1)
    return torch.cat([normalize(part.mean(dim=1)) for part in (flat, strangest)], dim=1)


def _worst(distances: Tensor) -> torch.return_types.topk:
    flat = distances.flatten(1)
    return flat.topk(max(1, round(WORST_SHARE * flat.shape[1])), dim=1)


class PatchDistance(Detector):
    """The mean distance of an image's strangest patches. `fitting.patch_bank` makes its bank."""

    reason = "a part of it is unlike any part of a good image"
    needs = Needs(patches=True)
    bank: Tensor  # in half precision
    spacing: Tensor  # each one's distance to its own neighbours

    @classmethod
    def of(cls, bank: Tensor, spacing: Tensor, views: TestViews) -> "PatchDistance":
        detector = cls(views)
        detector.register_buffer("bank", bank.half())
        detector.register_buffer("spacing", spacing)
        return detector

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        return None if hasattr(self, "bank") else "is that of --one-class alone"

    def distances(self, outputs: Outputs) -> Tensor:
        """(N, rows, columns). Kept with the outputs, since score and heat map both read them."""
        own = outputs.select(self.needs)
        extra = own.at(PLAIN).extra
        if "distances" not in extra:
            bank, pieces = self.bank.float(), own.patches.flatten(1, 2).split(_PATCHES_AT_ONCE, 1)
            with exact_float32(bank.device):
                found = torch.cat([excess(piece @ bank.T, self.spacing) for piece in pieces], dim=1)
            extra["distances"] = found.unflatten(1, own.patches.shape[1:3])
        return extra["distances"]

    def forward(self, outputs: Outputs) -> Tensor:
        return worst_mean(self.distances(outputs))

    def description(self, outputs: Outputs) -> Tensor:
        return described(outputs.select(self.needs).patches, self.distances(outputs))
