"""Make the results in docs/papers/, by their names. All but `headline-full` have the small scale.

DATA holds the sets that `RUNS` names: .npz files, folders of train/ and test/, and pacs-all/ with a
folder for each domain. `papers_page.py` then puts the results into docs/papers.md.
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

HERE = Path(__file__).parent
CIFAR10 = {"cifar10:train": "cifar10-train.npz", "cifar10:test": "cifar10-test.npz"}
USUAL = {
    **CIFAR10,
    "cifar100:test": "cifar100-test.npz",
    "imagenet-fix": "tinyimagenet.npz",
    "textures": "dtd.npz",
    "svhn": "dtd.npz",
}
CIFAR100 = {
    "cifar100:train": "cifar100-train.npz",
    "cifar100:test": "cifar100-test.npz",
    "cifar10:test": "cifar10-test.npz",
}
FLOWERS_FOR_BIRDS = {
    "cub200": "flowers102",
    "food101": "grocery",
    "caltech256": "trashnet",
    "mit67": "aerial",
    "places365": "tomato",
    "dogs": "hands",
}
# Bound whole, CIFAR-100's test set is divided into outliers to train on and unknowns to test.
WITH_OUTLIERS = {**CIFAR10, "cifar100": "cifar100-test.npz"}
PACS = {"domainnet": "pacs-all"}
DRAWINGS = {}  # for figures that show their images, which must be ones that the project may ship

_SHARED = {"first_seed": 2, "without": ["csi"]}
# Each result that is not its experiment on the usual sets, with one seed.
RUNS = {
    "headline": {"seeds": 3},
    "headline-18-epochs": {
        "experiment": "headline",
        "epochs": 18,
        "without": ["consistency", "consistency-rotation"],
    },
    "headline-full": {
        "experiment": "headline",
        "scale": "paper",
        "without": ["consistency", "consistency-rotation"],
    },
    "consistency-table2": {"data": FLOWERS_FOR_BIRDS},
    "consistency-table3": _SHARED,
    "consistency-table4": {"data": FLOWERS_FOR_BIRDS},
    "consistency-table5": _SHARED,
    "consistency-table6": _SHARED,
    "consistency-table7": {"data": CIFAR100},
    "consistency-table8": {"data": CIFAR100},
    "puzzle-chance": {"experiment": HERE / "puzzle-chance.toml"},
    "puzzle-figure2": {"data": DRAWINGS},
    "puzzle-figure4": {"data": WITH_OUTLIERS},
    "puzzle-figure5": {"data": DRAWINGS},
    "puzzle-table1": {"data": PACS, "seeds": 3},
    "puzzle-table2": {"data": WITH_OUTLIERS},
    "puzzle-table6": {"data": PACS, "seeds": 3},
    "puzzle-table7": {"limit": 10_000},
    "puzzle-wider": {"experiment": HERE / "puzzle-wider.toml"},
    "puzzle-wider-60-epochs": {
        "experiment": HERE / "puzzle-wider.toml",
        "epochs": 60,
        "limit": 5000,
    },
}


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


def make(name, data, runs, results, **changes):
    options = {"experiment": name, "data": USUAL, "seeds": 1, "scale": "small"}
    options |= RUNS.get(name, {}) | changes
    bound = {role: data / one for role, one in options["data"].items()}
    options["data"] = bound or {"cifar10": drawings(runs)}
    result = demur.reproduce(output=runs, **options)
    print(result.pop("markdown"), flush=True)
    del result["missing"]  # it names this machine's folders
    if result["figure"]:
        shutil.copyfile(result["figure"], results / f"{name}.png")
        result["figure"] = f"{name}.png"
    write_json(results / f"{name}.json", result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--runs", type=Path, default=Path("demur-runs"))
    parser.add_argument("--results", type=Path, default=HERE.parent / "docs" / "papers")
    given = parser.parse_args()
    os.environ["DEMUR_OFFLINE"] = "1"  # a set that is not bound leaves its cells empty
    keep_freed_memory()
    given.runs.mkdir(parents=True, exist_ok=True)
    changes = {name: one for name in ("seeds", "compile") if (one := getattr(given, name))}
    for name in given.names:
        make(name, given.data, given.runs, given.results, **changes)


if __name__ == "__main__":
    main()
