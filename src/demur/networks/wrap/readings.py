"""How to get logits from a foreign network, whatever it takes and returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Reading:
    """Stored in `NetworkSpec.arguments`. The defaults are those of an ordinary classifier."""

    output: int | str | None = None  # the place in a tuple or dict, if not the usual one
    logits_layer: str | None = None  # the layer before a final softmax or sigmoid
    probabilities: bool = False  # it ends in one, but no layer gives the logits
    needs_two_images: bool = False  # it calls squeeze(), and then fails on one image

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Reading":
        return cls(**arguments.get("reading", {}))

    def as_arguments(self) -> dict[str, Any]:
        return {} if self == Reading() else {"reading": asdict(self)}

    def pick(self, output: Any) -> Any:
        if self.output is not None:
            return entries_of(output)[self.output]
        return getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)

    def logits(self, values: Tensor) -> Tensor:
        """(images, classes), from one row of values for each image."""
        values = values.float()
        is_binary = values.shape[1] == 1
        if self.probabilities:
            values = torch.cat([1 - values, values], dim=1) if is_binary else values
            logs = values.clamp(min=_TINY).log()
            return logs - logs.mean(dim=1, keepdim=True)
        # Their softmax is the sigmoid, and neither class is the surer by construction.
        return torch.cat([-values, values], dim=1) / 2 if is_binary else values


def entries_of(output: Any) -> dict[Any, Any]:
    """The contents of a tuple, a dict or a dataclass."""
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return dict(getattr(output, "__dict__", {}))


def rows_of(values: Any, images: int) -> Tensor | None:
    """As (images, values), also from (images,) or (images, values, 1, 1); else None."""
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        return None
    if values.ndim == 0 or values.shape[0] != images or any(n != 1 for n in values.shape[2:]):
        return None
    return values.reshape(images, -1)


def are_alike(one: Tensor, other: Tensor) -> bool:
    """But for rounding, which other kernels and processors change."""
    return torch.allclose(one, other, rtol=0, atol=1e-2 * float(one.abs().max()) + 1e-4)
