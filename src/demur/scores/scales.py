"""Putting a term's values on a scale that is set by held-out known images."""

import torch
from torch import Tensor, nn

_KNOTS = 33
_LEAST_LEVEL, _KNOWN_SHARE_BELOW = 0.1, 0.95


class Scale(nn.Module):
    """Leaves the values as they are."""

    def fit(self, known: Tensor) -> None:
        pass

    def forward(self, values: Tensor) -> Tensor:
        return values


class Standardised(Scale):
    mean: Tensor
    deviation: Tensor

    def fit(self, known: Tensor) -> None:
        self.register_buffer("mean", known.mean())
        self.register_buffer("deviation", known.std().nan_to_num().clamp(min=1e-6))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


class NormalRank(Standardised):
    """The normal quantile of a value's rank among known scores, as a line through 33 knots.

    Past the largest known score it keeps rising, by 1 for each standard deviation. A capped rank
    would let an ordinary second part outvote a plainly foreign image.
    """

    knots: Tensor
    levels: Tensor

    def fit(self, known: Tensor) -> None:
        super().fit(known)
        count = len(known)
        reach = float(torch.special.ndtri(torch.tensor(count / (count + 1), dtype=torch.float64)))
        levels = torch.linspace(-reach, reach, _KNOTS, dtype=torch.float64, device=known.device)
        shares = (torch.special.ndtr(levels) * (count + 1) - 1) / max(count - 1, 1)
        self.register_buffer("knots", known.double().quantile(shares.clamp(0, 1)).float())
        self.register_buffer("levels", levels.float())

    def forward(self, values: Tensor) -> Tensor:
        spans = (self.knots[1:] - self.knots[:-1]).clamp(min=1e-30)
        climbed = ((values[:, None] - self.knots[:-1]) / spans).clamp(0, 1)
        within = self.levels[0] + (climbed * (self.levels[1:] - self.levels[:-1])).sum(dim=1)
        return within + (values - self.knots[-1]).relu() / self.deviation


class Excess(Scale):
    """How far a likeness of 0 to 1 is above both a fixed level and that of most known images.

    Outliers that resemble no known image, or many, then spend few of the false alarms that catch
    other unknowns.
    """

    level: Tensor

    def fit(self, known: Tensor) -> None:
        self.register_buffer("level", known.nanquantile(_KNOWN_SHARE_BELOW).clamp(min=_LEAST_LEVEL))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.level).relu()


SCALES = {"raw": Scale, "standard": Standardised, "rank": NormalRank, "excess": Excess}
