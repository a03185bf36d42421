"""Faster linear layers on AMD processors, for inference.

PyTorch sends float32 matrix products to Intel's MKL, which is about a quarter slower on AMD than
the oneDNN kernels that PyTorch also ships.
"""

import functools
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LEAST_VALUES = 50_000  # below this, setting the kernel up costs more than it saves


class OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) == 3:
            inputs, weight, bias = args
            if inputs.dtype == torch.float32 and inputs.numel() >= _LEAST_VALUES:
                linear = torch.ops.mkldnn._linear_pointwise
                return linear(inputs.contiguous(), weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


@functools.cache
def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def _is_amd() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def fastest_linear(images: Tensor) -> AbstractContextManager[Any]:
    is_plain = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    helps = is_plain and images.device.type == "cpu" and _is_amd() and is_available()
    return OneDnnLinear() if helps else nullcontext()
