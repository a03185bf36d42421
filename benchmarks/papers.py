"""Run experiments at the small scale on CIFAR-10, and keep the results in docs/papers/.

DATA holds cifar10-train.npz, cifar10-test.npz, cifar100-test.npz, tinyimagenet.npz and dtd.npz.
`papers_page.py` then puts the results into docs/papers.md. With `--add`, the seeds that a kept
result holds stay as they are, and only the further ones are run.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import demur
from demur.base.allocator import keep_freed_memory
from demur.base.files import write_json
from demur.research import catalogue, tables
from demur.research.measuring import Bench
from demur.research.roles import Roles
from demur.research.runs import Runs

RESULTS = Path(__file__).parents[1] / "docs" / "papers"
USUAL = {
    "cifar10:train": "cifar10-train",
    "cifar10:test": "cifar10-test",
    "cifar100:test": "cifar100-test",
    "imagenet-fix": "tinyimagenet",
    "textures": "dtd",
    "svhn": "dtd",
}
# For tables that train on CIFAR-100 alone, the two sets change places.
SWAPPED = {
    "cifar100:train": "cifar10-train",
    "cifar100:test": "cifar10-test",
    "cifar10:test": "cifar100-test",
}
# Bound whole, CIFAR-100's test set is divided into outliers to train on and unknowns to test.
WITH_OUTLIERS = {
    "cifar10:train": "cifar10-train",
    "cifar10:test": "cifar10-test",
    "cifar100": "cifar100-test",
}
OWN_ROLES = {
    "consistency-table4": {
        "cub200:train": "cifar10-train",
        "cub200:test": "cifar10-test",
        "food101": "cifar100-test",
        "caltech256": "tinyimagenet",
    },
    "consistency-table7": SWAPPED,
    "consistency-table8": SWAPPED,
    "puzzle-figure4": WITH_OUTLIERS,
    "puzzle-table2": WITH_OUTLIERS,
}
# These show their images, which must be ones that the project may ship.
ON_DRAWINGS = ("puzzle-figure2", "puzzle-figure5")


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


class Continued(Bench):
    """Answers for the seeds of an earlier result from its tables."""

    def __init__(self, earlier, data, folder):
        options = {name: value for name, value in earlier["changes"].items() if name != "seeds"}
        first_seed, without = options.pop("first_seed", 0), options.pop("without", "").split()
        roles, runs = Roles(data, None, options.pop("limit", None)), Runs(Path(folder) / "runs")
        super().__init__(roles, runs, options, first_seed, without)
        self.earlier = earlier

    def measure(self, cells, seed):
        if seed >= self.earlier["seeds"]:
            return super().measure(cells, seed)
        return [
            cell["values"][seed] if cell["values"] else None
            for table in self.earlier["tables"]
            for row in table["rows"]
            for column, cell in zip(table["columns"], row["cells"], strict=True)
            if column != "Mean"
        ]


def with_more_seeds(declared, bench, seeds):
    earlier = bench.earlier
    found, cells = tables.run_tables(declared.panels, bench, seeds)
    claims = [claim.check(cells) for claim in declared.claims]
    changes = {**earlier["changes"], "seeds": seeds}
    return {**earlier, "seeds": seeds, "changes": changes, "claims": claims, "tables": found}


def afresh(experiment, data, arguments):
    options = {"seeds": arguments.seeds, "scale": "small", "epochs": arguments.epochs}
    options |= {"first_seed": arguments.first_seed, "without": arguments.without}
    options |= {"limit": arguments.limit}
    result = demur.reproduce(experiment, arguments.runs, data=data, **options)
    print(result.pop("markdown"), flush=True)
    del result["missing"]  # it names this machine's folders
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiments", nargs="+")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--without", nargs="+", default=[], metavar="RECIPE")
    parser.add_argument("--add", action="store_true")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--runs", default="demur-runs")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    os.environ["DEMUR_OFFLINE"] = "1"  # a set that is not bound leaves its cells empty
    keep_freed_memory()
    Path(arguments.runs).mkdir(parents=True, exist_ok=True)
    for experiment in arguments.experiments:
        roles = OWN_ROLES.get(experiment, USUAL)
        data = {role: arguments.data / f"{name}.npz" for role, name in roles.items()}
        if experiment in ON_DRAWINGS:
            data = {"cifar10": drawings(arguments.runs)}
        declared = catalogue.find(experiment)
        name = declared.name + (f"-{arguments.epochs}-epochs" if arguments.epochs else "")
        kept = arguments.results / f"{name}.json"
        if arguments.add:
            earlier = json.loads(kept.read_text())
            bench = Continued(earlier, data, arguments.runs)
            result = with_more_seeds(declared, bench, arguments.seeds)
        else:
            result = afresh(experiment, data, arguments)
            if result["figure"]:
                shutil.copyfile(result["figure"], kept.with_suffix(".png"))
                result["figure"] = f"{name}.png"
        write_json(kept, result)


if __name__ == "__main__":
    main()
