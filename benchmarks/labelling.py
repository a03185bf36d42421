"""Labels chosen by `next_to_label` against labels by chance, and the labelling page's waits.

Each DATA's train/ is made skewed: its classes, in random order, keep from 45 images down to 5.
Four labels a class are spent, at once or in four rounds. A model is fitted on those, and names the
last quarter of each class's files, which no choice saw. test/ is never opened.

That model is the page's own. With --train it is `demur.train`'s, which takes far longer.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from common import describe_machine, print_table

import demur
from demur.base.options import TrainOptions
from demur.datasets.resolve import resolve
from demur.labelling.choosing import rows_to_label
from demur.labelling.describing import Described, Describer
from demur.labelling.labels import Labels
from demur.labelling.quick_model import fit_discriminant, probabilities_by
from demur.labelling.session import Goal, Session

WAYS = {"Chance": 0, "At once": 1, "In four rounds": 4}


def skewed(by_class, random):
    sizes = random.permutation(np.geomspace(45, 5, len(by_class)).round().astype(int))
    kept = [random.permutation(rows)[:size] for rows, size in zip(by_class, sizes, strict=True)]
    return random.permutation(np.concatenate(kept))


def chosen(vectors, labels, count, rounds):
    """As `next_to_label` chooses, on vectors that are read once for all draws."""
    rows = [] if rounds else list(range(count))
    for _ in range(rounds):
        names = [str(label) if row in rows else None for row, label in enumerate(labels)]
        rows += rows_to_label(vectors, names, count // rounds).tolist()
    return rows


def accuracies(dataset, vectors, arguments):
    labels, classes = dataset.labels, len(dataset.classes)
    by_class = [np.flatnonzero(labels == label) for label in range(classes)]
    test = np.concatenate([rows[-len(rows) // 4 :] for rows in by_class])

    def accuracy(rows):
        if not arguments.train:
            fitted = fit_discriminant(vectors[rows], labels[rows], classes)
            return np.mean(probabilities_by(fitted, vectors[test], 1).argmax(1) == labels[test])
        options = {"recipe": arguments.recipe, "false_alarm": 0.2, "wear": False, "quiet": True}
        model = demur.train(dataset.subset(rows), **options)
        guesses = [row.best_guess for row in model.predict(dataset.subset(test), cache=True)]
        return np.mean(guesses == np.array(dataset.classes)[labels[test]])

    found = []
    for draw in range(arguments.first_draw, arguments.first_draw + arguments.draws):
        pool = skewed([np.setdiff1d(rows, test) for rows in by_class], np.random.default_rng(draw))
        picks = (chosen(vectors[pool], labels[pool], 4 * classes, one) for one in WAYS.values())
        found.append([accuracy(pool[rows]) for rows in picks])
    return 100 * np.array(found)


def wait_after_a_label(vectors, labels, images, labelled):
    """The table's write, the refit and a new round of groups. Real vectors are repeated, with
    noise, up to the number of images."""
    random = np.random.default_rng(0)
    rows = np.resize(random.permutation(len(labels)), images)
    points = vectors[rows] + random.normal(0, 0.005, (images, vectors.shape[1]))

    class Ready:
        def batches(self, *_):
            yield Described(np.arange(images), points, None, {})

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = [folder / f"{number}.jpg" for number in range(images)]
        given = Labels(folder / "labels.csv", paths)
        for label in np.unique(labels):
            given.give(np.flatnonzero(labels[rows[:labelled]] == label).tolist(), str(label))
        with closing(Session(folder, paths, given, Ready(), Goal(folder, print))) as session:
            session.start()
            while session.state()["busy"]:
                time.sleep(0.1)

            start = time.process_time()
            for _ in range(3):
                session.give([0], "1" if given.of[0] == "0" else "0")
                session.pass_round()
                session.state()

            return (time.process_time() - start) / 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--recipe", default="auto")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument(
        "--first-draw", type=int, default=100, help="Draws 0 to 33 tuned the method."
    )
    parser.add_argument("--train", action="store_true")
    arguments = parser.parse_args()
    describe_machine()
    found, describer = {}, None
    for data in arguments.data:
        dataset = resolve(data).labelled("train")
        describer = describer or Describer.planned(dataset, TrainOptions(recipe=arguments.recipe))
        batches = describer.batches(dataset, np.arange(len(dataset)))
        vectors = np.concatenate([batch.vectors for batch in batches]).astype(np.float32)
        found[Path(data).name] = accuracies(dataset, vectors, arguments)
    found["Mean"] = np.mean(list(found.values()), axis=0)
    means = np.array([one.mean(axis=0) for one in found.values()]).T.round(1)
    gains = found["Mean"] - found["Mean"][:, :1]
    errors = gains.std(axis=0) / np.sqrt(max(1, arguments.draws - 1))
    gained = [f"{one:.1f} ± {error:.1f}" for one, error in zip(gains.mean(0), errors, strict=True)]
    rows = [(way, *own, gain) for way, own, gain in zip(WAYS, means, gained, strict=True)]
    print_table(["Accuracy", *found, "Gain"], rows)
    sizes = ((500, 450), (10_000, 500), (10_000, 9_000))
    waits = [(*one, f"{wait_after_a_label(vectors, dataset.labels, *one):.2f}") for one in sizes]
    print_table(["Images", "Labelled", "Core-seconds after a label"], waits)


if __name__ == "__main__":
    main()
