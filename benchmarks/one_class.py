"""One-class training on DATA in the MVTec layout, beside anomalib.

`--anomalib` names the Python of an environment that has it. The halves split each test folder by
file number: the lower one took part in choosing some of demur's settings. `--strays N` also trains
with 5% of faulty images among the good ones, in N draws. They come from the lower half, so compare
the upper.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import describe_machine, print_table, run_demur
from PIL import Image
from scipy.stats import sem

import demur
from demur.base.allocator import keep_freed_memory
from demur.base.options import parse_assignments
from demur.base.text import natural_key
from demur.metrics.detection import auroc, tnr_at_tpr95

COLUMNS = [
    *("AUROC", "Upper half", "Caught at 5%", "False alarms", "Caught"),
    *("Training, s", "Images a second"),
]


def with_demur(good, paths, options):
    start = time.perf_counter()
    model = demur.train((good, ["good"] * len(good)), one_class=True, device="cpu", **options)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    rows = model.predict(paths)
    rate = len(paths) / (time.perf_counter() - start)
    scores, unknown = [row.score for row in rows], [row.unknown for row in rows]
    return {"scores": scores, "unknown": unknown, "seconds": seconds, "rate": rate}


def figures(found, is_good, is_upper):
    """In the order of COLUMNS. A method that sets no threshold lacks two."""
    scores = np.array(found["scores"])
    unknown = np.array(found.get("unknown", np.full(len(scores), np.nan)))
    whole = scores[is_good], scores[~is_good]
    upper = auroc(scores[is_good & is_upper], scores[~is_good & is_upper])
    own = unknown[is_good].mean(), unknown[~is_good].mean()
    shares = np.array([auroc(*whole), upper, tnr_at_tpr95(*whole), *own])
    return [*(100 * shares), found["seconds"], found["rate"]]


def growth(data):
    """With each good image once, and as ten crops that each lose a few more rows and columns."""
    rows = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch) / "good").mkdir()
            for path, cut in itertools.product((data / "train/good").iterdir(), range(copies)):
                with Image.open(path) as image:
                    image.crop((cut, cut, *image.size)).save(folder / f"{cut}-{path.stem}.png")
            file, count = Path(scratch) / "model.demur", len(list(folder.iterdir()))
            seconds, peak = run_demur("train", folder, "--one-class", "-o", file, cache=scratch)
            rows.append(
                [count, f"{seconds:.0f}", f"{peak:.2f}", f"{file.stat().st_size / 1e6:.0f}"]
            )
    print_table(["Images", "Training, s", "GB", "File, MB"], rows)


def with_anomalib(python, method, good, paths):
    asked = {"method": method, "train": list(map(str, good)), "test": list(map(str, paths))}
    command = [python, Path(__file__).with_name("with_anomalib.py")]
    output = subprocess.check_output(command, input=json.dumps(asked), text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--anomalib")
    parser.add_argument("--methods", nargs="+", default=["SuperADD", "PatchCore"])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--strays", type=int, nargs="?", const=1, default=0, metavar="N")
    parser.add_argument(
        "--growth", action="store_true", help="only train, also on ten times as many"
    )
    arguments = parser.parse_args()
    describe_machine()
    if arguments.growth:
        return growth(arguments.data)
    keep_freed_memory()
    paths, is_upper = [], []
    for kind in sorted((arguments.data / "test").iterdir()):
        files = sorted(kind.iterdir(), key=lambda path: natural_key(path.name))
        paths += files
        is_upper += [index >= len(files) // 2 for index in range(len(files))]
    is_good, is_upper = np.array([path.parent.name == "good" for path in paths]), np.array(is_upper)
    good = sorted((arguments.data / "train/good").iterdir())
    options = parse_assignments(arguments.set)
    found = {"demur": with_demur(good, paths, options)}
    lower, random = np.flatnonzero(~is_good & ~is_upper), np.random.default_rng(0)
    for draw in range(1, arguments.strays + 1):
        faulty = [paths[row] for row in random.choice(lower, round(len(good) / 19), False)]
        found[f"demur, strays of draw {draw}"] = with_demur(good + faulty, paths, options)
    for method in arguments.methods if arguments.anomalib else ():
        found[method] = with_anomalib(arguments.anomalib, method, good, paths)
    rows = {name: figures(one, is_good, is_upper) for name, one in found.items()}
    if len(draws := list(rows.values())[1 : 1 + arguments.strays]) > 1:
        rows["The draws' mean"], rows["Its standard error"] = np.mean(draws, axis=0), sem(draws)
    print_table(
        ["", *COLUMNS], [[name, *(f"{one:.2f}" for one in row)] for name, row in rows.items()]
    )


if __name__ == "__main__":
    main()
