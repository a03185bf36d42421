"""`--max-error` and `--coverage` on test photos. The first split is the data's own; the others
deal all its photos afresh into parts of the same sizes."""

import argparse

import numpy as np
from common import describe_machine, print_table

import demur
from demur.base.messages import quiet
from demur.datasets.resolve import resolve

FIGURES = ("error_rate", "answered", "coverage", "label_set_size")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--max-error", type=float, default=0.03)
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    describe_machine()
    parts = [resolve(arguments.data).labelled(part) for part in ("train", "test")]
    paths = np.array([part.source(row) for part in parts for row in range(len(part))])
    labels = np.array([part.classes[label] for part in parts for label in part.labels])
    order, rows = np.arange(len(paths)), []
    for seed in range(arguments.splits):
        train, test = ((list(paths[one]), labels[one]) for one in np.split(order, [len(parts[0])]))
        with quiet(warnings_too=True):
            model = demur.train(train, max_error=arguments.max_error, coverage=0.95, seed=seed)
            figures = demur.evaluate(model, test)
        rows.append([figures[name] for name in FIGURES])
        print(np.round(rows[-1], 3), flush=True)
        order = np.random.default_rng(seed).permutation(len(paths))
    summaries = {"least": np.min, "mean": np.mean, "most": np.max}
    print_table(
        ["", *FIGURES],
        [[name, *summary(rows, axis=0).round(3)] for name, summary in summaries.items()],
    )


if __name__ == "__main__":
    main()
