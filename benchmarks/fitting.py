"""The time to fit a frozen model on cached features, and with ten times the images or the classes.
The images are seen very small, which leaves the number of features as it is.

Many classes are made from DATA: each is one image in five noisy crops."""

import argparse
import time

import numpy as np
from common import describe_machine, print_table

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions
from demur.calibration.splits import sample_of
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.run import prepared
from demur.images.decode import Preprocess

SIDE, EACH = 28, 5


def seconds_to_fit(data, **options):
    with prepared(data, TrainOptions(size=SIDE, quiet=True, **options)) as (strategy, inputs):
        strategy.fit(inputs)
        start = time.perf_counter()
        strategy.fit(inputs)
        return time.perf_counter() - start


def many_classes(dataset, count):
    random, larger = np.random.default_rng(0), Preprocess(SIDE + 8, SIDE + 8, "squash")
    originals = decode_all(sample_of(dataset, count), larger).take(slice(None)).repeat(EACH, axis=0)
    corners = random.integers(9, size=(len(originals), 2))
    crops = np.stack(
        [one[y:, x:][:SIDE, :SIDE] for one, (y, x) in zip(originals, corners, strict=True)]
    )
    noisy = (crops + random.normal(0, 8, crops.shape)).clip(0, 255).astype(np.uint8)
    return noisy, np.arange(count).repeat(EACH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="dinov2-small")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    dataset, rows = resolve(arguments.data).labelled("train"), []
    for name, sets, options in (
        ("500 and 5,000 images", [sample_of(dataset, count) for count in (500, 5000)], {}),
        (
            f"100 and 1,000 classes of {EACH}",
            [many_classes(dataset, count) for count in (100, 1000)],
            {"near_copies": False},
        ),
    ):
        few, many = (seconds_to_fit(one, backbone=arguments.backbone, **options) for one in sets)
        rows.append([name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])
    print_table(["Seconds", "Fewer", "More", "Ratio"], rows)


if __name__ == "__main__":
    main()
