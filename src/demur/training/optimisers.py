"""A stage's optimisers and their schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from demur.networks.network import Network
from demur.training.muon import Muon
from demur.training.stage import Optimiser

WARM_UP = 0.1
_SGD_RATE_PER_MUON_RATE = 0.2 / 0.03
_NEW_HEAD_RATE = 1e-3


def rate_factor(schedule: str, step: int, steps: int) -> float:
    done = step / steps
    if schedule == "steps":
        return 0.1 ** ((done >= 0.5) + (done >= 0.75))
    warming = (step + 1) / (WARM_UP * steps)
    if schedule == "cosine":
        return min(warming, (1 + math.cos(math.pi * done)) / 2)
    return min(warming, (1 - done) / (1 - WARM_UP), 1.0)


class Optimisers:
    """Rates live in tensors on the device, so that a captured step follows the schedule."""

    def __init__(self, network: Network, settings: Optimiser, bf16: bool = False) -> None:
        self.device = network.mean.device
        self.rates: list[tuple[Tensor, float]] = []
        self.named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        rest, rate = dict(self.named), settings.learning_rate
        self.parts: list[torch.optim.Optimizer] = []
        if settings.kind == "muon":
            if filters := [rest.pop(name) for name, p in self.named.items() if p.ndim == 4]:
                on_gpu = self.device.type == "cuda"
                self.parts.append(Muon(filters, self._rate(rate), bf16=bf16 and on_gpu))
            rate *= _SGD_RATE_PER_MUON_RATE
        groups = self._groups(rest, rate, settings)
        if settings.kind == "adamw":
            capturable = self.device.type == "cuda"
            self.parts.append(torch.optim.AdamW(groups, fused=True, capturable=capturable))
        else:
            nesterov = settings.kind == "muon"
            self.parts.append(torch.optim.SGD(groups, momentum=0.9, nesterov=nesterov, fused=True))

    def _rate(self, peak: float) -> Tensor:
        self.rates.append((torch.tensor(peak, device=self.device), peak))
        return self.rates[-1][0]

    def _groups(
        self, named: dict[str, nn.Parameter], rate: float, settings: Optimiser
    ) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in named.items():
            is_new = settings.kind == "adamw" and not name.startswith("backbone.")
            decay = 0.0 if name.endswith("class_weights") else settings.weight_decay
            key = max(rate, _NEW_HEAD_RATE) if is_new else rate, decay
            groups.setdefault(key, []).append(parameter)
        return [
            {"params": parameters, "lr": self._rate(peak), "weight_decay": decay}
            for (peak, decay), parameters in groups.items()
        ]

    def scale_rates(self, factor: float) -> None:
        for rate, peak in self.rates:
            rate.fill_(peak * factor)

    def zero_grad(self) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for part in self.parts
            for name, parameter in self.named.items()
            for key, value in part.state.get(parameter, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        owner = {p: part for part in self.parts for g in part.param_groups for p in g["params"]}
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            parameter = self.named[name]
            # Fused kernels walk memory in order, so state must have its parameter's strides.
            like = parameter if value.shape == parameter.shape else value.to(self.device)
            owner[parameter].state[parameter][key] = torch.empty_like(like).copy_(value)
