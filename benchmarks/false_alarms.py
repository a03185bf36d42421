"""The false-alarm rate on DATA's test images, for an asked 5%, when the data is awkward.

plain     trained on train/, and with --no-near-copies
altered   tested on degraded copies of the test images, and on copies moved by a tenth of the side
copies    trained on each folder given with --also in place of train/
rare      each class in turn cut to 20 images, beside the others as one or several classes
outliers  each class in turn refused from 20 examples, while each of --pairs others is left out;
          with --foreign, also given 20 images of that DATA in their place
"""

import argparse
from pathlib import Path

import numpy as np
from common import describe_machine, print_table

from demur.base.allocator import keep_freed_memory
from demur.base.options import TrainOptions
from demur.calibration.splits import sample_of
from demur.datasets.dataset import Dataset
from demur.datasets.resolve import resolve
from demur.datasets.store import decode_all
from demur.fitting.run import prepared
from demur.images.corruptions import degraded

FEW = 20


def percent(share):
    return f"{100 * np.mean(share):.1f}"


def fit(data, arguments, outliers=None, **options):
    settings = TrainOptions(recipe=arguments.recipe, quiet=True, **options)
    with prepared(data, settings, outliers) as (strategy, inputs):
        return strategy.fit(inputs)


def judged(result, dataset):
    return result.judge(decode_all(dataset, result.inputs.preprocess))


def rate_row(name, result, test):
    verdicts, info = judged(result, test), result.model.info()
    is_right = verdicts.guess == test.labels_among(result.inputs.classes)
    figures = verdicts.unknown, info["accuracy"], is_right
    return [name, info["near_copies"] or 0, *map(percent, figures)]


RATE_HEADER = ["", "Near copies", "False alarms", "Accuracy reported", "On test images"]


def plain(train, test, arguments):
    rows = [
        rate_row("default", fit(train, arguments), test),
        rate_row("`--no-near-copies`", fit(train, arguments, near_copies=False), test),
    ]
    print_table(RATE_HEADER, rows)


def moved(image, angle):
    """By a tenth of its side. The edge is repeated, so that no black border gives it away."""
    step = round(len(image) / 10)
    down, right = step + np.round(step * np.array([np.sin(angle), np.cos(angle)])).astype(int)
    padded = np.pad(image, ((step, step), (step, step), (0, 0)), mode="edge")
    return padded[down : down + image.shape[0], right : right + image.shape[1]]


def altered(train, test, arguments):
    result, test = fit(train, arguments), sample_of(test, arguments.most)
    pixels = decode_all(test, result.inputs.preprocess).take(slice(None))
    random = np.random.default_rng(0)
    versions = {
        "as they are": pixels,
        "degraded": np.stack([degraded(image, random) for image in pixels]),
        "moved": np.stack([moved(image, angle) for angle, image in enumerate(pixels)]),
    }
    sets = (Dataset.of(name, one, test.labels, test.classes) for name, one in versions.items())
    print_table(RATE_HEADER, [rate_row(one.name, result, one) for one in sets])


def copies(train, test, arguments):
    rows = [rate_row(Path(one).name, fit(one, arguments), test) for one in arguments.also]
    print_table(RATE_HEADER, rows)


def rare(train, test, arguments):
    rows = []
    for label, name in enumerate(train.classes):
        own, others = np.flatnonzero(train.labels == label), np.flatnonzero(train.labels != label)
        random = np.random.default_rng(label)
        few, many = random.permutation(own)[:FEW], random.permutation(others)[:380]
        kept = train.subset(np.sort(np.concatenate([few, many])))
        paths = [kept.source(index) for index in range(len(kept))]
        row, is_rare = [name], test.labels == label
        for data in (Dataset.of("two", paths, kept.labels == label), kept):
            unknown = judged(fit(data, arguments), test).unknown
            row += [unknown[is_rare].mean(), unknown[~is_rare].mean()]
        rows.append(row)
    header = ["Rare class", "Of two: rare", "common", "Of all: rare", "common"]
    print_with_mean(header, rows)


def outliers(train, test, arguments):
    foreign = arguments.foreign and resolve(arguments.foreign).labelled("train")
    count, rows = len(train.classes), []
    for label, name in enumerate(train.classes):
        random = np.random.default_rng(label)
        own = random.permutation(np.flatnonzero(train.labels == label))
        given = {"none": None, "of that kind": train.subset(own[:FEW])}
        if foreign:
            given["foreign"] = foreign.subset(random.permutation(len(foreign))[:FEW])
        others = ((label + step) % count for step in range(1, count)[: arguments.pairs])
        each = [refused(train, test, (label, one), given.values(), arguments) for one in others]
        rows.append([name, *np.mean(each, axis=0)])
    columns = ["that kind", "the other", "false alarms"]
    header = [f"Examples {examples}: {column}" for examples in given for column in columns]
    print_with_mean(["Refused", *header], rows)


def refused(train, test, left_out, examples, arguments):
    """With each set of examples: the share of each left-out class, and of the known ones."""
    known = train.only_classes(set(train.classes) - {train.classes[one] for one in left_out})
    kinds = [*(test.labels == one for one in left_out), ~np.isin(test.labels, left_out)]
    verdicts = (judged(fit(known, arguments, one), test) for one in examples)
    return [one.unknown[kind].mean() for one in verdicts for kind in kinds]


def print_with_mean(header, rows):
    rows = [*rows, ["mean", *np.mean([row[1:] for row in rows], axis=0)]]
    print_table(header, [[name, *map(percent, shares)] for name, *shares in rows])


def main():
    parts = {part.__name__: part for part in (plain, altered, copies, rare, outliers)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--also", nargs="+", default=[], metavar="FOLDER")
    parser.add_argument("--foreign", metavar="DATA")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--most", type=int, default=100, help="test images to alter")
    parser.add_argument("--recipe", default="auto")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    train, test = (resolve(arguments.data).labelled(part) for part in ("train", "test"))
    for name in arguments.parts:
        parts[name](train, test, arguments)


if __name__ == "__main__":
    main()
