"""Choosing a device and a precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from demur.base.errors import DemurError, OutOfMemoryError, unknown_name
from demur.base.messages import warn

# On the CPU, a failed allocation is a plain RuntimeError or OSError that says one of these.
_NO_MEMORY = ("allocate memory", "not enough memory", "bad_alloc", "can't start new thread")


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown_name("device", str(name), ["auto", "cpu", "cuda", "cuda:0"]) from None
    if device.type not in ("cpu", "cuda"):
        raise DemurError(f"demur runs on cpu or cuda, not on '{name}'.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DemurError(
            f"There is no device '{name}': PyTorch sees {torch.cuda.device_count()} CUDA GPUs. "
            "Use --device cpu."
        )
    return device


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
    """A GPU may round float32 to TF32, and scores would then move with the batch size."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark
    matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark = "ieee", "ieee", False
    try:
        yield
    finally:
        matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark = before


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
