"""Run experiments at the small scale on CIFAR-10, and keep the results in docs/papers/.

DATA holds cifar10-train.npz, cifar10-test.npz, cifar100-test.npz, tinyimagenet.npz and dtd.npz.
`papers_page.py` then puts the results into docs/papers.md.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import demur
from demur.base.allocator import keep_freed_memory
from demur.base.files import write_json

RESULTS = Path(__file__).parents[1] / "docs" / "papers"
USUAL = {
    "cifar10:train": "cifar10-train",
    "cifar10:test": "cifar10-test",
    "cifar100:test": "cifar100-test",
    "imagenet-fix": "tinyimagenet",
    "textures": "dtd",
    "svhn": "dtd",
}
# These train on CIFAR-100 alone, so the two sets change places.
SWAPPED = {
    "cifar100:train": "cifar10-train",
    "cifar100:test": "cifar10-test",
    "cifar10:test": "cifar100-test",
}
# These show their images, which must be ones that the project may ship.
ON_DRAWINGS = ("puzzle-figure2", "puzzle-figure5")
ON_CIFAR100 = ("consistency-table7", "consistency-table8")


def drawings(folder):
    """Ten classes of plain shapes, at 32 pixels."""
    random, images, labels = np.random.default_rng(0), [], np.arange(400) % 10
    for label in labels:
        image = Image.new("RGB", (128, 128), tuple(random.integers(150, 240, 3)))
        pen, centre = ImageDraw.Draw(image), random.integers(52, 76, 2).tolist()
        pen.rectangle((0, 88, 128, 128), tuple(random.integers(60, 150, 3)))
        pen.regular_polygon((*centre, 44), 3 + int(label) // 2, fill=("navy", "crimson")[label % 2])
        images.append(np.asarray(image.reduce(4)))
    names = [f"{3 + label // 2} sides, {('blue', 'red')[label % 2]}" for label in range(10)]
    np.savez(path := Path(folder) / "drawings.npz", images=images, labels=labels, classes=names)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiments", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--runs", default="demur-runs")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    os.environ["DEMUR_OFFLINE"] = "1"  # a set that is not bound leaves its cells empty
    keep_freed_memory()
    Path(arguments.runs).mkdir(parents=True, exist_ok=True)
    for experiment in arguments.experiments:
        roles = SWAPPED if experiment in ON_CIFAR100 else USUAL
        data = {role: arguments.data / f"{name}.npz" for role, name in roles.items()}
        if experiment in ON_DRAWINGS:
            data = {"cifar10": drawings(arguments.runs)}
        result = demur.reproduce(
            experiment,
            arguments.runs,
            data=data,
            seeds=arguments.seeds,
            scale="small",
            epochs=arguments.epochs,
        )
        print(result.pop("markdown"), flush=True)
        del result["missing"]  # it names this machine's folders
        name = result["experiment"] + (f"-{arguments.epochs}-epochs" if arguments.epochs else "")
        if result["figure"]:
            shutil.copyfile(result["figure"], arguments.results / f"{name}.png")
            result["figure"] = f"{name}.png"
        write_json(arguments.results / f"{name}.json", result)


if __name__ == "__main__":
    main()
