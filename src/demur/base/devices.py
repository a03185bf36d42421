"""Choosing a device and a precision."""

import functools
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from demur.base import environment
from demur.base.errors import DemurError, OutOfMemoryError, unknown_name
from demur.base.host import usual_dtypes
from demur.base.messages import warn

# On the CPU, a failed allocation is a plain RuntimeError or OSError that says one of these.
_NO_MEMORY = ("allocate memory", "not enough memory", "bad_alloc", "can't start new thread")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        return _best_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown_name("device", str(name), ["auto", "cpu", "cuda", "cuda:0"]) from None
    if device.type not in ("cpu", "cuda"):
        raise DemurError(f"demur runs on cpu or cuda, not on '{name}'.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DemurError(
            f"There is no device '{name}': PyTorch sees {torch.cuda.device_count()} CUDA GPUs. "
            f"{_why_no_gpu() or 'Use --device cpu.'}"
        )
    if device.type == "cuda" and (fault := _lack_of_kernels(device)):
        raise DemurError(f"{fault} Or use --device cpu.")
    return device


def _best_device() -> torch.device:
    gpu = torch.device("cuda")
    fault = _lack_of_kernels(gpu) if torch.cuda.is_available() else _why_no_gpu()
    if fault:
        _warn_once(f"Running on the CPU. {fault}")
    return gpu if torch.cuda.is_available() and not fault else torch.device("cpu")


def _lack_of_kernels(device: torch.device) -> str | None:
    """CUDA runs a kernel on every GPU that is at least as new as the one it was built for."""
    built = [int(n) for name in torch.cuda.get_arch_list() for n in re.findall(r"_(\d+)", name)]
    if not built:  # as with AMD's builds, whose names are gfx942 and the like
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor >= min(built):
        return None
    return (
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name(device)} (compute "
        f"capability {major}.{minor}). Install a build for an older CUDA from pytorch.org."
    )


def _why_no_gpu() -> str | None:
    """For a machine with NVIDIA's driver whose user has not hidden the GPUs."""
    is_hidden = environment.is_defined("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available() or is_hidden or not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return "This PyTorch was built without CUDA. Install a CUDA build from pytorch.org."
    return f"PyTorch cannot use the GPU; its driver may be too old for CUDA {torch.version.cuda}."


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)


def use_bf16(precision: str, device: torch.device) -> bool:
    """Emulated bf16 is slower than float32, so it is never used."""
    if precision not in ("auto", "float32", "bf16"):
        raise unknown_name("precision", precision, ["auto", "float32", "bf16"])
    native = has_native_bf16(device)
    if precision == "bf16" and not native:
        warn(f"This {device.type} has no bf16 instructions; using float32.")
    return native and precision != "float32"


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """A GPU may round float32 to TF32, and the host program may have asked for that or for fewer
    bits. Scores would then move with the batch size, and away from their threshold."""
    backends: Any = torch.backends
    switches = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),
    }
    with usual_dtypes(), ExitStack() as stack:
        for switch in switches.get(device.type, ()):
            if switch.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        if device.type == "cuda":
            stack.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
            backends.cudnn.benchmark = False
        yield


@contextmanager
def explaining_out_of_memory(advice: str, on_cpu: str | None = None) -> Iterator[None]:
    """`on_cpu` replaces the advice when it is the machine's own memory that ran out."""
    try:
        yield
    except DemurError:
        raise
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"The GPU ran out of memory. {advice}") from error
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _NO_MEMORY):
            raise OutOfMemoryError(f"The machine ran out of memory. {on_cpu or advice}") from error
        raise
