"""`review` on unlabelled sets whose truth is known, with each class left out of training in turn.

A set holds up to 200 known images, and 25 or none of the left-out class. Each DATA has train/ and
test/. To decide anything, use --within-training, which never opens test/. `--tinted` adds a set
under warm light, and `--scaling` times the analysis alone, on synthetic features.
"""

import argparse
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import describe_machine, print_table

from demur.analysis.review.pool import Images
from demur.analysis.review.unlabelled import review_unlabelled
from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions, parse_assignments
from demur.calibration import splits
from demur.datasets.dataset import Dataset
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.run import prepared
from demur.model.reference import HeldOut, sketch

KNOWN, NEW, TINTED, WARM_LIGHT = 200, 25, 80, (1, 0.75, 0.45)
HEADER = ["Known alone: changed", "With new: changed", "Called a shift", "New flagged"]
HEADER += ["By `predict`", "Known flagged", "First group is new"]


def judged(result, images):
    features = sketch(result.describe(images, np.arange(len(images))))
    return result.judge(images).changed(features=features)


def reviewed(model, verdicts):
    images = Images(verdicts.features, verdicts.score, verdicts.guess)
    return review_unlabelled(images, verdicts.unknown, model.state.held_out, model.false_alarm)


def one_draw(model, verdicts, is_new, random):
    known, new = (random.permutation(np.flatnonzero(side)) for side in (~is_new, is_new))
    rows = random.permutation(np.concatenate([known[:KNOWN], new[:NEW]]))
    alone, found = (reviewed(model, verdicts.rows(one)) for one in (known[:KNOWN], rows))
    is_new, is_unknown = is_new[rows], verdicts.unknown[rows]
    flagged = [found.is_flagged[is_new], is_unknown[is_new], found.is_flagged[~is_new]]
    is_first_new = bool(found.groups) and is_new[found.groups[0]].mean() > 0.5
    return [alone.changed, found.changed, bool(found.shifted), *map(np.mean, flagged), is_first_new]


def is_tint_a_shift(result, images):
    pixels = images.take(splits.spread_sample(images.labels, TINTED)) * np.array(WARM_LIGHT)
    tinted = decode_all(Dataset.of("tinted", pixels.astype(np.uint8)), result.inputs.preprocess)
    return bool(reviewed(result.model, judged(result, tinted)).shifted)


def measure(data, arguments):
    options = TrainOptions.gather({"quiet": True, **parse_assignments(arguments.set)})
    random, found = np.random.default_rng(0), []
    with prepared(resolve(data).labelled("train"), options) as (strategy, inputs):
        everything = inputs.images
        if arguments.within_training:
            grouped = strategy.fit(inputs).inputs.images
            is_held = splits.folds(grouped, options.folds, seed=1) % 3 == 1
            inputs = replace(inputs, images=everything.subset(np.flatnonzero(~is_held)))
        else:
            test = decode_all(resolve(data).labelled("test"), inputs.preprocess)
            test = test.among(inputs.classes)
        step = -(-len(inputs.classes) // (arguments.classes or len(inputs.classes)))
        for label, name in list(enumerate(inputs.classes))[::step]:
            if arguments.within_training:
                test = everything.subset(np.flatnonzero(is_held | (everything.labels == label)))
            result, is_new = strategy.fit(inputs.without(name)), test.labels == label
            verdicts = judged(result, test)
            found += [
                one_draw(result.model, verdicts, is_new, random) for _ in range(arguments.draws)
            ]
        known = test.subset(np.flatnonzero(~is_new))
        tint = [is_tint_a_shift(result, known)] if arguments.tinted else []
    print(Path(data).name, np.mean(found, axis=0).round(2), *tint, flush=True)
    return [*np.mean(found, axis=0), *tint]


def scaling(count):
    random = np.random.default_rng(0)
    centres, spread = random.normal(size=(7, 1024)), random.normal(size=(40, 1024)) / 6

    def draw(count, kinds):
        labels = random.integers(kinds, size=count)
        points = centres[labels] + random.normal(size=(count, 40)) @ spread
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        return points.astype(np.float16), random.normal(size=count) + 2 * (labels == 6), labels % 6

    known, images = HeldOut(*draw(1500, 6), np.arange(1500)), Images(*draw(count, 7))
    tracemalloc.start()
    start = time.perf_counter()
    review_unlabelled(images, images.scores > 1.645, known, 0.05)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [count, f"{seconds:.1f}", f"{peak / 1e9:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="as recipe=fast")
    parser.add_argument("--within-training", action="store_true")
    parser.add_argument("--classes", type=int, help="leave out only so many, evenly spaced")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--tinted", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    if arguments.scaling:
        print_table(["Images", "Seconds", "Peak GB"], [scaling(count) for count in (5000, 50_000)])
    if results := {Path(data).name: measure(data, arguments) for data in arguments.data}:
        results["Mean"] = np.mean(list(results.values()), axis=0)
        rows = [[name, *(f"{100 * one:.0f}" for one in row)] for name, row in results.items()]
        print_table(["Data", *HEADER, *["Tinted: a shift"] * arguments.tinted], rows)


if __name__ == "__main__":
    main()
