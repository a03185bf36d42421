"""Tuning how memory is freed, for the command alone: a library must not change its host's."""

import atexit
import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def collect_cycles_rarely() -> None:
    """torch makes a million lasting objects, which the collector would walk again and again while
    they are imported, and once more at the exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_ARENA_MAX, 1)  # other threads' arenas ignore the rest
        libc.mallopt(_TRIM_THRESHOLD, 1024**3)
