"""A frozen backbone's large weights in 8 bits each, which makes its file a quarter of the size."""

import torch
from torch import Tensor, nn

_RUN = 32  # neighbouring weights that share one step
_STEPS = ":steps"


def round_weights(backbone: nn.Module) -> None:
    """Give it the weights that a file will hold, so that saving changes no score."""
    backbone.load_state_dict(unpacked(packed(backbone.state_dict())))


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


def unpacked(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {name: values for name, values in stored.items() if not name.endswith(_STEPS)}
    for name in weights:
        if name + _STEPS in stored:
            weights[name] = weights[name].float().mul_(stored[name + _STEPS]).flatten(1)
    return weights
