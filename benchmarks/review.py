"""`review` on piles of test images, with each class left out of training in turn.

A pile holds up to 200 known test images and 25, 3 or none of the left-out class. `--scaling` times
the analysis alone, on synthetic features.
"""

import argparse
import time
import tracemalloc
from pathlib import Path

import numpy as np
from common import describe_machine, print_table

from demur.analysis.review.pool import Images
from demur.analysis.review.unlabelled import review_unlabelled
from demur.base.options import TrainOptions
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.run import prepared
from demur.model.reference import HeldOut
from demur.runtime.verdicts import Verdicts

KNOWN, NEW = 200, (25, 3, 0)


def one_pile(model, verdicts, is_new, count, random):
    known, new = (random.permutation(np.flatnonzero(side)) for side in (~is_new, is_new))
    rows = random.permutation(np.concatenate([known[:KNOWN], new[:count]]))
    pile, is_new = verdicts.rows(rows), is_new[rows]
    images = Images(pile.features, pile.score, pile.guess)
    found = review_unlabelled(images, pile.unknown, model.parts.held_out, model.false_alarm)
    flagged = [one[is_new].sum() / max(1, is_new.sum()) for one in (found.is_flagged, pile.unknown)]
    purity = is_new[found.groups[0]].mean() if found.groups else 0
    return [found.changed, *flagged, found.is_flagged[~is_new].mean(), purity, bool(found.shifted)]


def measure(data, draws):
    train, test = (resolve(data).labelled(part) for part in ("train", "test"))
    random, found = np.random.default_rng(0), {count: [] for count in NEW}
    with prepared(train, TrainOptions(quiet=True, pictures=False)) as (strategy, inputs):
        images = decode_all(test, inputs.preprocess)
        for name in train.classes:
            model = strategy.fit(inputs.without(name)).model
            verdicts = Verdicts.joined(list(map(model._explainer(cache=True), images.batches(16))))
            is_new = images.labels == test.classes.index(name)
            for count in NEW:
                piles = [one_pile(model, verdicts, is_new, count, random) for _ in range(draws)]
                print(name, count, np.mean(piles, axis=0).round(2), flush=True)
                found[count] += piles
    return [
        [Path(data).name, count, *(f"{100 * share:.1f}" for share in np.mean(piles, axis=0))]
        for count, piles in found.items()
    ]


def scaling(count):
    random = np.random.default_rng(0)
    centres, spread = random.normal(size=(7, 1024)), random.normal(size=(40, 1024)) / 6

    def draw(count, kinds):
        labels = random.integers(kinds, size=count)
        points = centres[labels] + random.normal(size=(count, 40)) @ spread
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        return points.astype(np.float16), random.normal(size=count) + 2 * (labels == 6), labels % 6

    known, pile = HeldOut(*draw(1500, 6), np.arange(1500)), Images(*draw(count, 7))
    tracemalloc.start()
    start = time.perf_counter()
    review_unlabelled(pile, pile.scores > 1.645, known, 0.05)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [count, f"{seconds:.1f}", f"{peak / 1e9:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    describe_machine()
    if arguments.scaling:
        print_table(["Images", "Seconds", "Peak GB"], [scaling(count) for count in (5000, 50_000)])
    header = ["Data", "New", "Changed", "New flagged", "By predict", "Known flagged"]
    rows = [row for data in arguments.data for row in measure(data, arguments.draws)]
    print_table([*header, "First group new", "Blames the camera"], rows)


if __name__ == "__main__":
    main()
