"""`predict` with several models, beside an earlier release with its own model, taking turns.

git worktree add ../released 0152947
python benchmarks/beside_release.py DATA ../released/src old.demur fast.demur auto.demur
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import describe_machine, print_table

TIMING = """
import sys, time
from pathlib import Path
import demur
from demur.base.allocator import keep_freed_memory

keep_freed_memory()
paths = sorted(path for path in Path(sys.argv[2]).rglob("*") if path.is_file())[: int(sys.argv[3])]
model = demur.load(sys.argv[1], device="cpu")
model.predict(paths[0])
start = time.perf_counter()
model.predict(paths)
print(len(paths) / (time.perf_counter() - start), time.perf_counter() - start)
"""


def timed(model, source, arguments):
    """Images a second once it is warm, and the seconds that it took to get there."""
    environment = {**os.environ, **({"PYTHONPATH": source} if source else {})}
    command = [sys.executable, "-c", TIMING, model, arguments.data, str(arguments.images)]
    start = time.perf_counter()
    rate, seconds = map(float, subprocess.check_output(command, env=environment).split())
    return rate, time.perf_counter() - start - seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("released_source")
    parser.add_argument("released_model")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    sources = {
        arguments.released_model: arguments.released_source,
        **dict.fromkeys(arguments.models),
    }
    rounds = [
        [timed(model, source, arguments) for model, source in sources.items()]
        for _ in range(arguments.rounds)
    ]
    medians = [
        [statistics.median(column) for column in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    rows = [
        [Path(model).name, f"{rate:.1f}", f"{rate / medians[0][0]:.2f}", f"{start:.1f}"]
        for model, (rate, start) in zip(sources, medians, strict=True)
    ]
    print_table(["Model", "Images a second", "Times the release's", "One image, in all, s"], rows)


if __name__ == "__main__":
    main()
