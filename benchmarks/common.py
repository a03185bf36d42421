"""What the benchmarks share."""

import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch


def describe_machine(device="cpu"):
    name = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(": ")[1] for line in lines if "model name" in line), name)
    gpu = f", {torch.cuda.get_device_name()}" if torch.device(device).type == "cuda" else ""
    print(
        f"{name}, {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}\n", flush=True
    )


def side_by_side(works, rounds=3, calls=1, warm_up=1):
    """Median seconds per call of each work, taking turns so that drift hits all alike."""

    def timed(work, count):
        start = time.perf_counter()
        for _ in range(count):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / max(count, 1)

    for work in works.values():
        timed(work, warm_up)
    times = [{name: timed(work, calls) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in works}


def run_demur(*arguments, cache=None, source=None):
    """Run the command in its own process; returns its seconds and peak memory in GB."""
    environment = {**os.environ, **({"DEMUR_CACHE": str(cache)} if cache else {})}
    environment |= {"PYTHONPATH": source} if source else {}
    # A child's peak memory starts at its parent's, so a small process stands in between.
    measure = (
        "import resource, subprocess, sys;"
        "code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-m", "demur", *map(str, arguments)]
    start = time.perf_counter()
    peak = int(subprocess.check_output(command, env=environment))
    return time.perf_counter() - start, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
