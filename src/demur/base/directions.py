"""The main directions of a cloud of points."""

import torch
from torch import Tensor

_MOST_EXACT = 600  # points; up to here the exact way is also the quicker


def main_directions(residuals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest variances, rising, and their directions as columns. A direction without
    variance may be zero."""
    if len(residuals) <= min(_MOST_EXACT, residuals.shape[1]):
        sums, mixes = torch.linalg.eigh(residuals @ residuals.T)
        sums, mixes = sums[-count:].clamp(min=0), mixes[:, -count:]
        lengths = torch.where(sums > 1e-6 * sums[-1], sums.sqrt(), torch.inf)
        return sums / len(residuals), residuals.T @ (mixes / lengths)
    # A randomised range finder (Halko et al. 2011).
    draws = torch.randn(len(residuals), count, generator=torch.Generator().manual_seed(0))
    basis = residuals.T @ draws[:, : min(residuals.shape)].to(residuals.device)
    basis = torch.linalg.qr(residuals.T @ torch.linalg.qr(residuals @ basis).Q).Q
    within = (residuals @ basis).double()
    variances, turn = torch.linalg.eigh(within.T @ within / len(residuals))
    return variances.clamp(min=0).float(), basis @ turn.float()
