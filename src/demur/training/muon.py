"""Muon (Jordan et al. 2024) for convolution filters.

PyTorch's own takes only matrices, one at a time. This one flattens filters, orthogonalises all
of one shape in a single batch, and reads its rate from a tensor so that it can be captured.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.7750, 2.0315


def orthogonalised(matrices: Tensor, steps: int = 4, bf16: bool = False) -> Tensor:
    """Newton-Schulz steps that push every singular value of each matrix towards 1."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if bf16 else x
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float()


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        filters: list[torch.nn.Parameter],
        lr: Tensor,
        momentum: float = 0.9,
        bf16: bool = False,
    ) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self.bf16 = bf16

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["momentum"])

    def _update(self, weights: list[Any], rate: Tensor, momentum: float) -> None:
        directions = []
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].mul_(momentum).add_(weight.grad)
            # Channels-last filters flatten without a copy in this order.
            directions.append(weight.grad.add(velocity, alpha=momentum).movedim(1, -1))
        stacked = torch.stack(directions)
        updates = orthogonalised(stacked.flatten(2), bf16=self.bf16).reshape(stacked.shape) * rate
        for weight, update in zip(weights, updates, strict=True):
            # Batch norm makes the scale free; fixing it takes the place of weight decay.
            weight.mul_(len(weight) ** 0.5 / (weight.norm() + 1e-12)).sub_(update.movedim(-1, 1))
