"""Run experiments at the small scale on CIFAR-10, and keep the results in docs/papers/.

DATA holds cifar10-train.npz, cifar10-test.npz, cifar100-test.npz, tinyimagenet.npz and dtd.npz.
`papers_page.py` then puts the results into docs/papers.md.
"""

import argparse
import os
import shutil
from pathlib import Path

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
ON_CIFAR100 = ("consistency-table7", "consistency-table8")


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
    for experiment in arguments.experiments:
        roles = SWAPPED if experiment in ON_CIFAR100 else USUAL
        result = demur.reproduce(
            experiment,
            arguments.runs,
            data={role: arguments.data / f"{name}.npz" for role, name in roles.items()},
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
