"""A `fast` model's exports beside an earlier release with its own model.

python benchmarks/light.py DATA ../released/src old.demur fast.demur fast.onnx fast-int8.onnx

Times the whole `predict` command on one image, then images a second, taking turns. The verdicts
are compared with the first of the new models' on DATA and `--more`, if that is given.
A class folder of DATA that the model lacks gives the left-out AUROC.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from beside_release import timed
from common import describe_machine, print_table, run_demur

import demur
from demur.metrics.detection import auroc


def speed(arguments, image):
    sources = {arguments.old: arguments.released_source, **dict.fromkeys(arguments.models)}
    runs = {model: [] for model in sources}
    for _ in range(arguments.rounds):
        for model, source in sources.items():
            first = run_demur("predict", model, image, source=source)
            runs[model].append([*first, timed(model, source, arguments)[0]])
    rows = []
    for model, found in runs.items():
        seconds, peak, rate = map(statistics.median, zip(*found, strict=True))
        size = Path(model).stat().st_size / 1e6
        rows.append(
            [Path(model).name, f"{size:.0f}", f"{seconds:.2f}", f"{peak:.2f}", f"{rate:.1f}"]
        )
    print_table(["File", "MB", "First answer, s", "Its memory, GB", "Images a second"], rows)


def agreement(models, data, more):
    sets = [data, *more]
    found = [[demur.load(model).predict(one) for one in sets] for model in models]
    classes = demur.load(models[0]).classes
    is_new = np.array([Path(row.path).parent.name not in classes for row in found[0][0]])
    rows = []
    for model, own in zip(models, found, strict=True):
        changed = [
            sum(a.label != b.label for a, b in zip(ours, first, strict=True))
            for ours, first in zip(own, found[0], strict=True)
        ]
        scores = np.array([row.score for row in own[0]])
        area = f"{100 * auroc(scores[~is_new], scores[is_new]):.2f}" if is_new.any() else ""
        rows.append([Path(model).name, area, changed[0], sum(changed)])
    counts = len(found[0][0]), sum(map(len, found[0]))
    print_table(["File", "Left-out AUROC", *(f"Changed of {count}" for count in counts)], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("released_source")
    parser.add_argument("old")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--more", nargs="*", help="DATA on which to compare verdicts, not time")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    if arguments.rounds:
        speed(arguments, next(path for path in Path(arguments.data).rglob("*") if path.is_file()))
    if arguments.more is not None:
        agreement(arguments.models, arguments.data, arguments.more)


if __name__ == "__main__":
    main()
