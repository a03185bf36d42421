"""The main directions of a cloud of points."""

import torch
from torch import Tensor


def main_directions(residuals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest variances, rising, and their directions as columns (Halko et al. 2011)."""
    draws = torch.randn(len(residuals), count, generator=torch.Generator().manual_seed(0))
    basis = residuals.T @ draws[:, : min(residuals.shape)].to(residuals.device)
    basis = torch.linalg.qr(residuals.T @ torch.linalg.qr(residuals @ basis).Q).Q
    within = (residuals @ basis).double()
    variances, turn = torch.linalg.eigh(within.T @ within / len(residuals))
    return variances.clamp(min=0).float(), basis @ turn.float()
