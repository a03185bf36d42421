"""The time to fit a frozen model on cached features, for N and for ten times N images of DATA.
The images are seen very small, which leaves the number of features as it is."""

import argparse
import time

from common import describe_machine, print_table

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions
from demur.calibration.splits import sample_of
from demur.datasets.resolve import resolve
from demur.fitting.backbones import STRONGEST
from demur.fitting.run import prepared


def seconds_to_fit(dataset, backbone):
    with prepared(dataset, TrainOptions(backbone=backbone, size=28, quiet=True)) as (
        strategy,
        inputs,
    ):
        strategy.fit(inputs)
        start = time.perf_counter()
        strategy.fit(inputs)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=500)
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    dataset, counts = (
        resolve(arguments.data).labelled("train"),
        (arguments.images, 10 * arguments.images),
    )
    rows = []
    for backbone in (STRONGEST, "dinov2-small"):
        few, many = (seconds_to_fit(sample_of(dataset, count), backbone) for count in counts)
        rows.append([backbone, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])
    print_table(["Seconds", *(f"{count:,} images" for count in counts), "Ratio"], rows)


if __name__ == "__main__":
    main()
