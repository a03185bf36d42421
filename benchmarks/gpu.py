"""The GPU measurements, in parts of under ten minutes, the most telling first.

Each call runs the next unfinished part and prints what is known so far; --all runs the rest, and
--only runs the parts named, again if need be. A part that fails is recorded with its output, and
the others go on. The parts on photos need --photos. Nothing is downloaded. The papers' rows resume
from their checkpoints on the next call if they overrun; a timed training cannot, and is recorded as
failed. They are a short look: `demur reproduce` at its own scale is what judges the claims.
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
DEMUR = [sys.executable, "-m", "demur"]
STEPS = [sys.executable, HERE / "training_step.py"]
OFFLINE = {"DEMUR_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
_OUTPUT_KEPT = 4000


class PartFailedError(Exception):
    pass


class Part:
    """Runs commands against one deadline, and keeps what they print."""

    def __init__(self, arguments):
        self.arguments, self.deadline = arguments, time.monotonic() + arguments.seconds

    def run(self, *command):
        environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, **OFFLINE}
        done = subprocess.run(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment,
            timeout=max(1, self.deadline - time.monotonic()),
        )
        if done.returncode:
            raise PartFailedError(f"{done.stdout[-_OUTPUT_KEPT:]}\nExit code {done.returncode}.")
        return done.stdout[-_OUTPUT_KEPT:]

    def captured_step(self):
        tests = HERE.parent / "tests/training/test_step.py"
        output = self.run(sys.executable, "-m", "pytest", "-q", tests, "-k", "captured")
        if "skipped" in output:
            raise PartFailedError(f"{output}\nThese tests need a GPU.")
        return {"output": output}

    def photos(self, *flags):
        """The default for photos, which needs its backbones' weights in the cache."""
        if len(self.arguments.photos or ()) < 2:
            raise PartFailedError("Give --photos KNOWN UNKNOWN.")
        known, *unknown = self.arguments.photos
        return self.training("--no-cache", *flags, sets=(known, known, unknown))

    def training(self, *flags, sets=None):
        given = self.arguments
        train, known, unknown = sets or (given.train, given.known, given.unknown)
        model, figures = given.output / "latest.demur", given.output / "latest.json"
        start = time.perf_counter()
        output = self.run(*DEMUR, "train", train, "-o", model, *flags, *given.also)
        seconds = time.perf_counter() - start
        unknown = [part for data in unknown for part in ("--unknown", data)]
        self.run(*DEMUR, "evaluate", model, "--known", known, *unknown, "--json", figures)
        warnings = [line for line in output.splitlines() if line.startswith("Warning")]
        return {
            "seconds": seconds,
            "output": "\n".join(warnings),
            **json.loads(figures.read_text()),
        }

    def papers(self):
        given, figures = self.arguments, self.arguments.output / "papers.json"
        roles = {
            "cifar10:train": given.train,
            "cifar10:test": given.known,
            "cifar100": given.unknown[0],
        }
        bound = [part for role, data in roles.items() for part in ("--data", f"{role}={data}")]
        settings = [part for setting in given.set for part in ("--set", setting)]
        settings += ["--limit", given.limit] if given.limit else []
        command = [*DEMUR, "reproduce", "headline", "--epochs", given.epochs, "--seeds", "1"]
        try:
            self.run(*command, *bound, *settings, "-o", given.output / "papers", "--json", figures)
        except subprocess.TimeoutExpired:
            return None
        result = json.loads(figures.read_text())
        # The second table's TinyImageNet and textures are extras, which may be missing.
        if not all(cell["values"] for row in result["tables"][0]["rows"] for cell in row["cells"]):
            raise PartFailedError(result["markdown"])
        return {"output": result["markdown"]}


PARTS = {
    "captured-step": Part.captured_step,
    "auto": lambda part: part.training(),
    "papers": Part.papers,
    "photos": Part.photos,
    "two-minutes": lambda part: part.training("--minutes", "2"),
    "best": lambda part: part.training("--recipe", "best"),
    "steps": lambda part: {"output": part.run(*STEPS)},
    "auto-seed-1": lambda part: part.training("--seed", "1"),
    "auto-seed-2": lambda part: part.training("--seed", "2"),
    "two-minutes-compiled": lambda part: part.training("--minutes", "2", "--compile"),
    "steps-compiled": lambda part: {
        "output": part.run(*STEPS, "--compile", "--recipes", "scratch")
    },
    "best-puzzle": lambda part: part.training("--recipe", "best", "--puzzle", "0.15"),
    "photos-fast": lambda part: part.photos("--recipe", "fast"),
    "photos-best": lambda part: part.photos("--recipe", "best"),
    "pretrained": lambda part: part.training("--recipe", "frozen", "--no-cache"),
}


def run_part(name, arguments):
    """Its result, or None if it should go on in the next call."""
    try:
        return PARTS[name](Part(arguments))
    except PartFailedError as error:
        return {"failed": True, "output": str(error)}
    except subprocess.TimeoutExpired as error:
        output = (error.output or b"").decode(errors="replace")[-_OUTPUT_KEPT:]
        return {"failed": True, "output": f"{output}\nStopped after {arguments.seconds:g} s."}


def show(results):
    for name, found in results.items():
        if found["output"]:
            print(f"== {name}{': FAILED' if found.get('failed') else ''}\n{found['output']}\n")
    trained = {name: found for name, found in results.items() if "seconds" in found}
    if trained:
        sets = list(dict.fromkeys(one for found in trained.values() for one in found["unknown"]))
        print_table(
            ["Run", "Seconds", "Accuracy", "ECE", *sets],
            [row_of(*one, sets) for one in trained.items()],
        )


def row_of(name, found, sets):
    aurocs = [found["unknown"].get(one, {}).get("auroc") for one in sets]
    shares = [found["accuracy"], found["ece"], *aurocs]
    return [
        name,
        f"{found['seconds']:.0f}",
        *("" if s is None else f"{100 * s:.1f}" for s in shares),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demur-runs/gpu"))
    parser.add_argument("--train", default="cifar10:train")
    parser.add_argument("--known", default="cifar10:test")
    parser.add_argument("--unknown", nargs="+", default=["cifar100:test", "uniform-noise"])
    parser.add_argument(
        "--photos", nargs="+", metavar="DATA", help="photos in train/ and test/, then unknown sets"
    )
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--seconds", type=float, default=570, help="that a part may take")
    parser.add_argument("--epochs", type=int, default=30, help="for `papers`")
    parser.add_argument("--limit", type=int, help="images of each set, to rehearse `papers`")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for `papers`")
    parser.add_argument("--also", nargs=argparse.REMAINDER, default=[], help="flags for `train`")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    possible = [name for name in PARTS if arguments.photos or not name.startswith("photos")]
    left = [name for name in possible if name not in results]
    chosen = arguments.only or (left if arguments.all else left[:1])
    for name in chosen:
        print(f"Part {list(PARTS).index(name) + 1} of {len(PARTS)}: {name}", flush=True)
        if (found := run_part(name, arguments)) is None:
            print(f"{name} is unfinished; the next call goes on with it.")
        else:
            results[name] = found
            path.write_text(json.dumps(results, indent=2))
    show(results)
    sys.exit(any(results.get(name, {}).get("failed") for name in chosen))


if __name__ == "__main__":
    main()
