"""From a cell's settings to its number."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import softmax

from demur.base.errors import DemurError, DivergedError, UnavailableError, look_up
from demur.base.messages import warn
from demur.base.text import listing
from demur.calibration.conformal import WORST_SCORE
from demur.datasets.dataset import Dataset
from demur.metrics import detection
from demur.metrics.reliability import ece
from demur.research.catalogue import Settings
from demur.research.claims import GROUPS, Reading, Training, selectors
from demur.research.roles import Roles
from demur.research.runs import Arrays, Run, Runs
from demur.training.recipes import RECIPES

PAPER_EPOCHS = 200
PROBE_IMAGES = 1000
CELL_KEYS = frozenset(
    {"known", "unknown", "outliers", "metric", "score", "views", "mean", "layer", "perturbed"}
    | {"relative_to", "schedule"}
)


def correct(known: Arrays) -> np.ndarray:
    return known["logits"].argmax(axis=1) == known["labels"]


# Accuracy and ECE come from one plain pass with no temperature, as in the papers.
_OF_KNOWN: dict[str, Callable[[Arrays], float]] = {
    "accuracy": lambda known: float(correct(known).mean()),
    "ece": lambda known: ece(softmax(known["logits"], axis=1).max(axis=1), correct(known)),
}
_OF_BOTH: dict[str, Callable[[Arrays, Arrays], float]] = {
    "auroc": lambda known, other: detection.auroc(known["score"], other["score"]),
    "aupr": lambda known, other: detection.aupr(known["score"], other["score"]),
    "tnr_at_tpr95": lambda known, other: detection.tnr_at_tpr95(known["score"], other["score"]),
    "fpr_at_95": lambda known, other: detection.fpr_at_95(known["score"], other["score"]),
    "oscr": lambda known, other: detection.oscr(known["score"], correct(known), other["score"]),
}


@dataclass
class Bench:
    """One experiment's data, runs and overrides."""

    roles: Roles
    runs: Runs
    overrides: dict[str, Any]
    first_seed: int = 0
    without: Sequence[str] = ()  # recipes whose cells stay empty
    only_known: Sequence[str] = ()  # if any, cells that train on another set stay empty
    epochs: int | None = None  # of the scale, if it replaces those that the cells declare
    missing: dict[str, None] = field(default_factory=dict)

    def note_missing(self, error: DemurError) -> None:
        if str(error) not in self.missing:
            warn(str(error))
        self.missing[str(error)] = None

    def run_for(self, cell: Settings, seed: int) -> Run:
        if "known" not in cell:
            raise DemurError("Every cell needs `known`, the role that it trains on.")
        if self.only_known and cell["known"] not in self.only_known:
            raise UnavailableError(f"This scale trains only on {listing([*self.only_known])}.")
        options = {"recipe": "plain", **{k: v for k, v in cell.items() if k not in CELL_KEYS}}
        options |= {**self.overrides, "seed": self.first_seed + seed}
        if options.get("puzzle_label") != "cosine":
            options.pop("similarity_size", None)  # so that other tables' runs are found
        if options["recipe"] in self.without:
            raise UnavailableError(f"The recipe '{options['recipe']}' was left out, as asked.")
        if "epochs" in self.overrides:
            options["epochs"] = _epochs_for(options["recipe"], options["epochs"])
        outliers = self.roles.open(cell["outliers"], "train") if "outliers" in cell else None
        return self.runs.run(self.roles.open(cell["known"], "train", True), outliers, options)

    def runs_for(self, cells: Sequence[Settings], seed: int) -> list[Run]:
        """Each run that these cells need and have the data for, once."""
        runs = {}
        for cell in cells:
            with suppress(UnavailableError):
                run = self._checked_run(cell, seed)
                runs[run.folder] = run
        return list(runs.values())

    def sets_for(self, cell: Settings) -> list[Dataset]:
        """The known test set, then any unknown sets that the metric reads."""
        others = selectors(cell) if cell.get("metric", "auroc") in _OF_BOTH else []
        known = self.roles.open(cell["known"], "test", True)
        return [known, *(self.roles.open(selector, "test") for selector in others)]

    def _checked_run(self, cell: Settings, seed: int) -> Run:
        """The published sets have a few images on both sides, so only a majority is refused."""
        run = self.run_for(cell, seed)
        for dataset in self.sets_for(cell):
            seen = run.trained_on(dataset)
            found = f"{seen:,} of {len(dataset):,} test images of {dataset.name} are trained on."
            if seen > len(dataset) / 2:
                raise UnavailableError(f"{found} Bind other images to ROLE:train and ROLE:test.")
            if seen:
                self.roles.notes[found] = None
        return run

    def measure(self, cells: Sequence[Settings], seed: int) -> list[Reading | None]:
        """Cells that share a run are measured together, so that the run is loaded once."""
        groups: dict[tuple[Any, int | None], list[int]] = defaultdict(list)
        for index, cell in enumerate(cells):
            metric = cell.get("metric", "auroc")
            look_up("metric", metric, {**_OF_KNOWN, **_OF_BOTH, "cost": None})
            if metric in _OF_BOTH and not selectors(cell):
                raise DemurError(f"A cell with the metric '{metric}' needs `unknown`.")
            if metric == "oscr" and not _score_of(cell):
                raise DemurError("A probe names no class, so it has no OSCR.")
            try:
                folder = self._checked_run(cell, seed).folder
            except UnavailableError as error:
                self.note_missing(error)
            else:
                groups[folder, cell.get("views")].append(index)
        values: list[Reading | None] = [None] * len(cells)
        for indices in groups.values():
            try:
                found = self._of_one_run([cells[index] for index in indices], seed)
            except (UnavailableError, DivergedError) as error:
                self.note_missing(error)
            else:
                for index, value in zip(indices, found, strict=True):
                    values[index] = value
        return values

    def _of_one_run(self, cells: list[Settings], seed: int) -> list[Reading | None]:
        run, wanted = self.run_for(cells[0], seed), defaultdict(set)
        wanted[self.sets_for(cells[0])[0]].add("msp")
        for cell in cells:
            for dataset in self.sets_for(cell) if _score_of(cell) else []:
                wanted[dataset].add(_score_of(cell))
        scores = run.scores(wanted, cells[0].get("views"))
        values: list[Reading | None] = []
        for cell in cells:
            try:
                values.append(self._reading(cell, run, scores, seed))
            except UnavailableError as error:  # such as a block that this network lacks
                self.note_missing(error)
                values.append(None)
        return values

    def _reading(
        self, cell: Settings, run: Run, scores: dict[tuple[Dataset, str], Arrays], seed: int
    ) -> Reading:
        metric, name = cell.get("metric", "auroc"), _score_of(cell)
        known, *others = self.sets_for(cell)
        training = self._training(cell, run, scores[known, "msp"])
        if metric == "cost":
            cost = _seconds(run) / _seconds(self.run_for(cell["relative_to"], seed))
            return Reading(cost, np.full(GROUPS, cost), training)
        inputs: list[tuple[Arrays, ...]]
        if metric in _OF_KNOWN:
            inputs = [(scores[known, name],)]
        elif name:
            inputs = [(scores[known, name], scores[other, name]) for other in others]
        else:
            inputs = [probe(run, known, other, cell.get("layer"), seed) for other in others]
        if any((one["score"] >= WORST_SCORE).any() for sets in inputs for one in sets):
            raise UnavailableError(
                f"With {run.options['recipe']}, the score '{name}' is not a finite number for "
                "some images."
            )
        measure: Callable[..., float] = _OF_KNOWN.get(metric) or _OF_BOTH[metric]
        value, *jackknife = (
            100
            * float(np.mean([measure(*(_without(one, group) for one in sets)) for sets in inputs]))
            for group in (None, *range(GROUPS))
        )
        return Reading(value, np.array(jackknife), training)

    def _training(self, cell: Settings, run: Run, known: Arrays) -> Training:
        recipe, count, info = run.options["recipe"], len(known["labels"]), run.model.info()
        declared = _epochs_for(recipe, self.epochs) if self.epochs else cell["schedule"]
        usual, is_limited = RECIPES.get(info["recipe"]), run.options.keys() & {"epochs", "minutes"}
        if declared is None and usual and (is_limited or not usual.adapts):
            declared = usual.stages[0].epochs
        commonest = int(np.unique(known["labels"], return_counts=True)[1].max())
        accuracy, chance = 100 * _OF_KNOWN["accuracy"](known), 100 * commonest / count
        return Training(recipe, accuracy, chance, count, info.get("epochs"), declared)


def _epochs_for(recipe: str, epochs: int) -> int:
    """CSI keeps its longer schedule beside the others."""
    longer = RECIPES["csi"].stages[0].epochs / PAPER_EPOCHS if recipe == "csi" else 1
    return round(epochs * longer)


def _without(images: Arrays, group: int | None) -> Arrays:
    """The groups depend on a set's size alone, so that every cell leaves out the same images."""
    count = len(images["score"])
    if group is None or count < 2:
        return images
    is_kept = np.random.default_rng(count).permutation(count) % GROUPS != group
    return {name: values[is_kept] for name, values in images.items()}


def _score_of(cell: Settings) -> str:
    """The detector that a cell reads, or "" if it reads none."""
    metric, score = cell.get("metric", "auroc"), cell.get("score", "msp")
    if metric in _OF_KNOWN:
        return "msp"
    return "" if metric == "cost" or score == "probe" else score


def _seconds(run: Run) -> float:
    return run.model.info().get("training_seconds") or run.model.info()["seconds"]


def layer_of(run: Run, dataset: Dataset, layer: int | None) -> np.ndarray:
    layers = run.layers(dataset)
    if layer is not None and layer >= len(layers):
        raise UnavailableError(f"This backbone has only {len(layers) - 1} blocks.")
    return np.concatenate(layers, axis=1) if layer is None else layers[layer]


def probe(
    run: Run, known: Dataset, other: Dataset, layer: int | None, seed: int
) -> tuple[Arrays, Arrays]:
    """The one protocol that trains on unknown images: a logistic regression on a block's
    features, fitted on 1,000 images of each side (at most half) and scored on the rest."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    random = np.random.default_rng(seed)
    sides = [random.permutation(layer_of(run, dataset, layer)) for dataset in (known, other)]
    count = min(PROBE_IMAGES, *(len(side) // 2 for side in sides))
    fitted = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    fitted.fit(np.concatenate([side[:count] for side in sides]), np.repeat([0, 1], count))
    first, second = ({"score": fitted.decision_function(side[count:])} for side in sides)
    return first, second
