"""A taught model beside one trained on the same images at once. See docs/teaching.md.

    teaching.py class DATA...     12 images of a class that training left out
    teaching.py rounds DATA       twenty rounds, with a new class in some of them
    teaching.py domain FIRST OTHER...    15 images a class of another domain
    teaching.py one-class DATA    half of the good images are taught

DATA has train/ and test/; a domain is a folder of class folders. Every model is saved and loaded
before it is taught, and its training photos are deleted. With --alone, the cache is empty too.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import print_table

import demur
from demur.base.messages import quiet
from demur.base.options import parse_assignments
from demur.metrics.detection import auroc

random = np.random.default_rng(0)


def listed(folder):
    """Rows of a path and its class, shuffled."""
    return random.permutation([(str(p), p.parent.name) for p in sorted(folder.glob("*/*"))])


def as_data(*sets):
    rows = np.concatenate(sets)
    return list(map(Path, rows[:, 0])), rows[:, 1].tolist()


def of(rows, *classes):
    return rows[np.isin(rows[:, 1], classes)]


def figures(model, rows):
    """Accuracy and false alarms, in percent."""
    answers = model.predict(as_data(rows)[0], cache=True)
    is_right = np.array([one.best_guess for one in answers]) == rows[:, 1]
    return 100 * is_right.mean(), 100 * np.mean([one.unknown for one in answers])


class Bench:
    def __init__(self, folder, options, is_alone):
        self.folder, self.options, self.is_alone = folder, options, is_alone

    def train(self, first, *later):
        """In the order that a taught model has them, so that the two get much the same folds."""
        return demur.train(as_data(first[first[:, 0].argsort()], *later), **self.options)

    def stored(self, rows):
        """The file of a model of these images."""
        copies = self.folder / "photos"
        for path, name in rows:
            (copies / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copies / name)
        demur.train(copies, path := self.folder / "start.demur", **self.options)
        shutil.rmtree(copies)
        return path

    def teach(self, path, rows):
        """The taught model, from its own file."""
        empty = {"DEMUR_CACHE": tempfile.mkdtemp(dir=self.folder)} if self.is_alone else {}
        with mock.patch.dict(os.environ, empty):
            demur.teach(path, as_data(rows)).save(self.folder / "taught.demur")
        return demur.load(self.folder / "taught.demur")


def show(header, rows, with_mean=True):
    if with_mean and len(rows) > 1:
        rows = [*rows, ["Mean", *np.mean([row[1:] for row in rows], axis=0)]]
    print_table(header, [[row[0], *(f"{value:.1f}" for value in row[1:])] for row in rows])


def new_class(bench, sets):
    results = []
    for data in sets:
        train, test = listed(data / "train"), listed(data / "test")
        *old, new = np.unique(train[:, 1])
        start, lesson = bench.stored(of(train, *old)), of(train, new)[:12]
        models = bench.teach(start, lesson), bench.train(of(train, *old), lesson)
        both = np.transpose([figures(model, test) for model in models]).ravel()
        before = figures(demur.load(start), of(test, *old))[1]
        apart = [figures(one, of(test, *part))[1] for part in (old, [new]) for one in models]
        results.append([data.name, *both, before, *apart, start.stat().st_size / 1e6])
    parts = (f"{part}, {kind}" for part in ("old", "new") for kind in ("taught", "trained"))
    alarms = (f"Alarms, {kind}" for kind in ("taught", "trained", "before", *parts))
    show(["Set", "Taught", "Trained", *alarms, "MB"], results)


def rounds(bench, sets):
    """Half of the classes are old, and never taught again."""
    (data,) = sets
    train, test = listed(data / "train"), listed(data / "test")
    classes = np.unique(train[:, 1])
    old, new = np.array_split(classes, 2)
    path, later = bench.stored(of(train, *old)), np.concatenate([of(train, one) for one in new])
    results = [["At the start", *figures(demur.load(path), of(test, *old))]]
    for number, lesson in enumerate(np.array_split(later, 20), 1):
        model, path = bench.teach(path, lesson), bench.folder / "taught.demur"
        if number % 5 == 0:
            results.append([f"Round {number}", *figures(model, of(test, *old))])
    results.append(
        ["Trained on all", *figures(bench.train(of(train, *old), later), of(test, *old))]
    )
    show(["Old classes", "Accuracy", "Alarms"], results, with_mean=False)


def domains(bench, sets):
    first, results = listed(sets[0]), []
    start = bench.stored(first)
    for folder in sets[1:]:
        rows = listed(folder)
        lesson = np.concatenate([of(rows, name)[:15] for name in np.unique(rows[:, 1])])
        test = rows[~np.isin(rows[:, 0], lesson[:, 0])]
        models = demur.load(start), bench.teach(start, lesson), bench.train(first, lesson)
        results.append([folder.name, *np.transpose([figures(one, test) for one in models]).ravel()])
    kinds = "before", "taught", "trained"
    show(["Domain", *(f"{a}, {b}" for a in ("Accuracy", "Alarms") for b in kinds)], results)


def one_class(bench, sets):
    (data,) = sets
    bench.options["one_class"] = True
    (first, second), test = np.array_split(listed(data / "train"), 2), listed(data / "test")
    start, is_good, results = bench.stored(first), test[:, 1] == first[0, 1], []
    models = demur.load(start), bench.teach(start, second), bench.train(first, second)
    for name, model in zip(("Before", "Taught", "Trained"), models, strict=True):
        answers = model.predict(as_data(test)[0])
        scores, unknown = (np.array([getattr(a, k) for a in answers]) for k in ("score", "unknown"))
        found = auroc(scores[is_good], scores[~is_good]), unknown[~is_good].mean()
        results.append([name, *(100 * one for one in (*found, unknown[is_good].mean()))])
    show(["Model", "AUROC", "Caught", "Alarms"], results, with_mean=False)


def main():
    kinds = {"class": new_class, "rounds": rounds, "domain": domains, "one-class": one_class}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--set", action="append", default=[], help="an option, as recipe=fast")
    arguments = parser.parse_args()
    options = {"quiet": True, **parse_assignments(arguments.set)}
    with tempfile.TemporaryDirectory() as folder, quiet(warnings_too=True):
        kinds[arguments.kind](Bench(Path(folder), options, arguments.alone), arguments.data)


if __name__ == "__main__":
    main()
