"""How many threads can really run at once."""

import math
import os
from contextlib import suppress
from pathlib import Path

from demur.base import environment

CONTROL_GROUPS = Path("/sys/fs/cgroup")
# A container's share of time and the period that it is a share of, in cgroups 2 and 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def usable_cores() -> int:
    asked = environment.text("OMP_NUM_THREADS") or ""
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no limit is written "max" or -1
            text = " ".join((CONTROL_GROUPS / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1
