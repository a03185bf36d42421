"""Every environment variable that demur reads. Each is read when it is needed, not at import."""

import os
from pathlib import Path

from demur.base.errors import DemurError

VARIABLES = {
    "DEMUR_CACHE": "The folder for decoded images, unpacked zips and features.",
    "DEMUR_CACHE_GB": "The most that cached features may take, in gigabytes.",
    "DEMUR_DATA": "The folder of benchmark sets.",
    "DEMUR_KEY": "The key that `demur serve` asks for.",
    "DEMUR_OFFLINE": "Download neither weights nor data sets.",
    "XDG_CACHE_HOME": "Takes the place of `~/.cache`.",
    "OMP_NUM_THREADS": "The threads that a network may use.",
    "OMP_WAIT_POLICY": "Whether idle threads spin. If set, GOMP_SPINCOUNT is left alone.",
    "GOMP_SPINCOUNT": "How long an idle thread spins.",
    "ORT_DISABLE_TELEMETRY": "demur sets it to 1 before it imports ONNX Runtime.",
    "CUDA_VISIBLE_DEVICES": "The GPUs that PyTorch may use.",
    "RANK": "Set by torchrun: this process's number.",
    "LOCAL_RANK": "Set by torchrun: its number on this machine.",
    "WORLD_SIZE": "Set by torchrun: the number of processes.",
}


def text(name: str) -> str | None:
    """None if the variable is unset or empty."""
    assert name in VARIABLES, name
    return os.environ.get(name) or None


def path(name: str) -> Path | None:
    given = text(name)
    return None if given is None else Path(given).expanduser()


def is_defined(name: str) -> bool:
    """Even as the empty string."""
    return text(name) is not None or name in os.environ


def is_on(name: str) -> bool:
    return (text(name) or "0").lower() not in ("0", "false", "no", "off")


def number(name: str, default: float) -> float:
    given = text(name)
    try:
        return default if given is None else float(given)
    except ValueError:
        raise DemurError(f"{name} must be a number, not '{given}'.") from None


def set_default(name: str, value: str) -> None:
    """For a library that reads the variable when it is imported. The user's own value stays."""
    if text(name) is None:
        os.environ[name] = value
