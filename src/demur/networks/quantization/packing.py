"""A frozen backbone's large weights in 8 bits each, which makes its file a quarter of the size."""

from typing import Any

import torch
from torch import Tensor, nn

_RUN = 32  # neighbouring weights that share one step
_STEPS = ":steps"


def round_weights(backbone: nn.Module) -> None:
    """Give it the weights that a file will hold, so that saving changes no score."""
    load(backbone, packed(backbone.state_dict()))
    unpack(backbone)


def packed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    result = dict(weights)
    for name, weight in weights.items():
        if "blocks." in name and weight.ndim == 2 and weight.shape[1] % _RUN == 0:
            runs = weight.unflatten(1, (-1, _RUN))
            # A step of few digits times 127 is exact, so packing again gives the same numbers.
            steps = (runs.abs().amax(dim=2, keepdim=True) / 127).clamp(min=1e-30).bfloat16()
            result[name] = (runs / steps).round().clamp(-127, 127).to(torch.int8)
            result[name + _STEPS] = steps
    return result


class PackedLinear(nn.Linear):
    """A layer whose weight stays packed. The 8-bit engine reads it once, so floats that lasted
    would only fill memory."""

    levels: Tensor
    steps: Tensor

    def __init__(self, layer: nn.Linear, levels: Tensor, steps: Tensor) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape
        runs = self.out_features, self.in_features // _RUN
        if (levels.shape, steps.shape) != ((*runs, _RUN), (*runs, 1)):
            raise RuntimeError(f"size mismatch for a layer of {tuple(layer.weight.shape)}")
        self.bias = layer.bias
        self.register_buffer("levels", levels, persistent=False)
        self.register_buffer("steps", steps, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.levels.float().mul_(self.steps.float()).flatten(1)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)


def load(network: nn.Module, stored: dict[str, Tensor]) -> None:
    """As `load_state_dict` with `assign`, for what `packed` gave."""
    rest = dict(stored)
    for name, layer in list(network.named_modules()):
        weight = f"{name}.weight"
        if isinstance(layer, nn.Linear) and weight + _STEPS in rest:
            levels, steps = rest.pop(weight), rest.pop(weight + _STEPS)
            network.set_submodule(name, PackedLinear(layer, levels, steps))
    network.load_state_dict(rest, assign=True)


def unpack(network: nn.Module) -> None:
    """For a network that is to compute in floats."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, PackedLinear):
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight, plain.bias = nn.Parameter(layer.weight, requires_grad=False), layer.bias
            network.set_submodule(name, plain.train(layer.training))
