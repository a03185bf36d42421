"""`--speed` from 640 x 480 JPEG files: what it takes, the rate that `predict` then has, and how
well a class left out is caught. Each DATA has train/ and test/, which are copied at that size.

The machine must be quiet until the last set's rate has been printed.
"""

import argparse
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from common import describe_machine, print_table, side_by_side
from left_out_classes import measure
from PIL import Image

import demur
from demur.base.allocator import keep_freed_memory
from demur.base.options import parse_assignments


def as_from_a_camera(data, folder):
    for path in data.glob("*/*/*"):
        copy = (folder / path.relative_to(data)).with_suffix(".jpg")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).convert("RGB").resize((640, 480)).save(copy, quality=90)
    return folder


def chosen_and_timed(data, options):
    model, files = demur.train(data, **options), sorted(data.glob("test/*/*"))
    seconds = side_by_side({"": lambda: model.predict(files)})[""]
    print(data.name, chosen := model.info()["speed"], len(files) / seconds, flush=True)
    return chosen, len(files) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--speed", type=float, default=100)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    options = {"speed": arguments.speed, "quiet": True, **parse_assignments(arguments.set)}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sets = [as_from_a_camera(data, Path(folder, data.name)) for data in arguments.data]
        for data, (chosen, rate) in [(data, chosen_and_timed(data, options)) for data in sets]:
            backbone, side = ",".join(chosen["backbones"]), chosen["side"]
            same = [*arguments.set, f"backbone={backbone}", f"size={side}"]
            how = SimpleNamespace(set=same, within_training=False, every=1, rivals=False)
            figures = 100 * np.array(measure(data, how)[0][:4])
            rows.append(
                [data.name, f"{backbone}, {side}", chosen["images_a_second"], rate, *figures]
            )
    rows.append(["Mean", "", *np.mean([row[2:] for row in rows], axis=0)])
    header = ["Data", "Takes", "Its estimate", "Images a second", "Accuracy", "False alarms"]
    cells = [[*row[:2], *(f"{one:.1f}" for one in row[2:])] for row in rows]
    print_table([*header, "AUROC", "Caught"], cells)


if __name__ == "__main__":
    main()
