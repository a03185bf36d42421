"""The GPU measurements, in parts of under ten minutes.

Each call runs the next unfinished part and prints what is known so far; --all runs the rest. A
part that overruns is stopped. The papers' rows then resume from their checkpoints on the next
call; a timed training cannot, and is recorded as over its time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from common import print_table

HERE = Path(__file__).parent
PART_SECONDS = 590
DEMUR = [sys.executable, "-m", "demur"]
TRAININGS = {
    **{f"auto, seed {seed}": ["--seed", str(seed)] for seed in range(3)},
    "auto in 2 minutes": ["--minutes", "2"],
    "auto in 2 minutes, compiled": ["--minutes", "2", "--compile"],
    "best": ["--recipe", "best"],
    "best with PuzzleShuffle": ["--recipe", "best", "--puzzle", "0.15"],
    "pretrained": ["--recipe", "frozen", "--no-cache"],
}


def commands(arguments):
    step = [sys.executable, HERE / "training_step.py"]
    papers = [*DEMUR, "reproduce", "headline", "--epochs", "30", "--seeds", "1"]
    return {
        "graph tests": [sys.executable, "-m", "pytest", HERE.parent / "tests", "-k", "captured"],
        "steps": step,
        "steps, compiled": [*step, "--compile", "--recipes", "scratch"],
        "papers": [*papers, "-o", arguments.output / "papers"],
    }


def run_training(name, arguments):
    model, figures = (arguments.output / f"latest.{suffix}" for suffix in ("demur", "json"))
    train = [*DEMUR, "train", arguments.train, "-o", model, *TRAININGS[name], *arguments.also]
    start = time.perf_counter()
    subprocess.run(train, check=True, timeout=PART_SECONDS - 60)
    seconds = time.perf_counter() - start
    unknown = [part for data in arguments.unknown for part in ("--unknown", data)]
    evaluate = [*DEMUR, "evaluate", model, "--known", arguments.known, *unknown, "--json", figures]
    subprocess.run(evaluate, check=True, timeout=PART_SECONDS - seconds)
    return {"seconds": seconds, **json.loads(figures.read_text())}


def run_part(name, arguments):
    """Its result, or None if it should run again."""
    try:
        if name in TRAININGS:
            return run_training(name, arguments)
        visible = {"CUDA_VISIBLE_DEVICES": "0", **os.environ}
        command = commands(arguments)[name]
        output = subprocess.check_output(command, text=True, timeout=PART_SECONDS, env=visible)
        return {"output": output}
    except subprocess.TimeoutExpired:
        return None if name == "papers" else {"output": f"{name}: over {PART_SECONDS} s"}


def show(results):
    trained = {name: found for name, found in results.items() if "seconds" in found}
    for found in results.values():
        print(found.get("output", ""))
    if trained:
        sets = list(next(iter(trained.values()))["unknown"])
        rows = [
            [
                name,
                f"{found['seconds']:.0f}",
                *(f"{100 * found[key]:.1f}" for key in ("accuracy", "ece")),
                *(f"{100 * found['unknown'][one]['auroc']:.1f}" for one in sets),
            ]
            for name, found in trained.items()
        ]
        print_table(["Run", "Seconds", "Accuracy", "ECE", *sets], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demur-runs/gpu"))
    parser.add_argument("--train", default="cifar10:train")
    parser.add_argument("--known", default="cifar10:test")
    parser.add_argument("--unknown", nargs="+", default=["cifar100:test", "uniform-noise"])
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--also", nargs=argparse.REMAINDER, default=[], help="flags for `train`")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    first, *later = commands(arguments)
    parts = [first, *TRAININGS, *later]
    while left := [name for name in parts if name not in results]:
        print(f"Part {len(parts) - len(left) + 1} of {len(parts)}: {left[0]}", flush=True)
        if (found := run_part(left[0], arguments)) is not None:
            results[left[0]] = found
            path.write_text(json.dumps(results, indent=2))
        if not arguments.all:
            break
    show(results)


if __name__ == "__main__":
    main()
