"""The papers' figures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from demur.augment.batching import to_float
from demur.augment.puzzle_shuffle import PuzzleShuffle, grids_for
from demur.base.errors import DivergedError, UnavailableError
from demur.calibration.splits import sample_of
from demur.datasets.dataset import Dataset
from demur.datasets.store import decode_all
from demur.fitting.features import Extractor
from demur.images.decode import Preprocess
from demur.metrics import detection
from demur.report import charts
from demur.research.catalogue import Panel, Settings
from demur.research.claims import selectors
from demur.research.measuring import Bench, correct, layer_of
from demur.research.runs import Run
from demur.research.tables import label_of
from demur.scores.odin import Odin
from demur.training.stage import Augmentation
from demur.training.views import Key, TrainingBatch, ViewMaker

MOST_MAPPED = 2000
_EXAMPLES = 6


def _image_grid(rows: list[tuple[str, list[np.ndarray]]], titles: list[str]) -> Figure:
    figure, axes = charts.grid(len(rows), max(len(images) for _, images in rows), (1.3, 1.35))
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for panels, (name, images) in zip(axes, rows, strict=True):
        panels[0].set_ylabel(charts.label(name, 16), fontsize=9)
        for panel, image in zip(panels, images, strict=False):
            panel.imshow(image, interpolation="nearest")
    for panel, title in zip(axes[0], titles, strict=False):
        panel.set_title(charts.label(title, 30), fontsize=9)
    return figure


def _displayable(images: torch.Tensor) -> list[np.ndarray]:
    return list(images.clamp(0, 1).permute(0, 2, 3, 1).cpu().numpy())


def domains(panel: Panel, bench: Bench, tables: Any) -> Figure:
    rows = []
    titles: list[str] = []
    for folder in bench.roles.domains():
        images, titles = [], []
        for half in "AB":
            dataset = bench.roles.open(f"domainnet/{folder.name}:{half}", "test")
            firsts = np.unique(dataset.required_labels(), return_index=True)[1][: _EXAMPLES // 2]
            store = decode_all(dataset.subset(firsts), Preprocess(128, 128, "crop"))
            images += list(store.take(slice(None)))
            titles += [f"{dataset.classes[label]} ({half})" for label in store.labels]
        rows.append((folder.name, images))
    return _image_grid(rows, titles)


def augmentations(panel: Panel, bench: Bench, tables: Any) -> Figure:
    """Puzzle Mix needs a trained network's saliency, so this trains the plain one."""
    run = bench.run_for(panel.base, 0)
    store, network = run.store(sample_of(run.known, _EXAMPLES)), run.model.state.networks[0]
    pixels, labels = (
        torch.from_numpy(v).to(network.mean.device) for v in (store.take(slice(None)), store.labels)
    )
    rows = []
    for row in panel.rows:
        settings = Augmentation(
            None, flips=False, augment=row.get("augment"), puzzle=row.get("puzzle", 0)
        )
        key = Key("augmix" if settings.augment == "augmix" else "labelled")
        images, _ = ViewMaker(settings, network)(TrainingBatch(pixels, labels, pixels), [key])  # type: ignore[arg-type]
        rows.append((row["label"], _displayable(images)))
    return _image_grid(rows, [])


def puzzle(panel: Panel, bench: Bench, tables: Any) -> Figure:
    dataset = bench.roles.open(panel.base["known"], "train", True)
    side: int = {**panel.base, **bench.overrides}["size"]
    store = decode_all(sample_of(dataset, 3), Preprocess(side, side, "crop"))
    images, labels = (
        to_float(torch.from_numpy(store.take(slice(None)))),
        torch.from_numpy(store.labels),
    )
    columns, titles = [], []
    for grid in grids_for(side):
        shuffled, soft = PuzzleShuffle(len(dataset.classes), 1, [grid])(images, labels)
        columns.append(_displayable(shuffled))
        titles.append(f"{grid} x {grid}: {soft[0, labels[0]]:.2f}")
    names = [dataset.classes[label] for label in store.labels]
    return _image_grid(list(zip(names, map(list, zip(*columns, strict=True)), strict=True)), titles)


@contextmanager
def _or_blank(bench: Bench) -> Iterator[None]:
    try:
        yield
    except (UnavailableError, DivergedError) as error:
        bench.note_missing(error)


def _features(run: Run, dataset: Dataset, cell: Settings) -> np.ndarray:
    if not cell.get("perturbed"):
        return layer_of(run, dataset, cell.get("layer", -1))
    outputs = Extractor.of(run.model).all(run.store(dataset), Odin.needs, "Perturbing")
    return outputs.at(Odin.needs.also[0]).features.cpu().numpy()


def tsne(panel: Panel, bench: Bench, tables: Any) -> Figure:
    bench.roles.open(panel.base["known"], "train", True)
    figure, axes = charts.grid(len(panel.rows), len(panel.columns), (3.8, 3.8))
    for (r, c), axis in np.ndenumerate(axes):
        cell = panel.cell(panel.rows[r], panel.columns[c], {})
        names = (label_of(entry, bench.roles) for entry in (panel.rows[r], panel.columns[c]))
        axis.set_title(charts.label(", ".join(filter(None, names)), 48), fontsize=10)
        axis.set_axis_off()
        sets = {bench.roles.name(cell["known"]): bench.roles.open(cell["known"], "test", True)}
        for selector in selectors(cell):
            with _or_blank(bench):
                name = bench.roles.name(selector)
                sets[f"{name} as {selector}" if name in sets else name] = bench.roles.open(
                    selector, "test"
                )
        with _or_blank(bench):
            run, most = bench.run_for(cell, 0), MOST_MAPPED // len(sets)
            groups = {
                name: _features(run, sample_of(one, most), cell) for name, one in sets.items()
            }
            charts.draw_map(axis, groups)
    return figure


def lines(panel: Panel, bench: Bench, tables: Any) -> Figure:
    figure, axes = charts.grid(size=(5.5, 4))
    columns = [charts.label(column) for column in tables[0]["columns"]]
    rows = [r for r in tables[0]["rows"] if any(cell["mean"] is not None for cell in r["cells"])]
    if not rows:
        raise UnavailableError("There is nothing to draw.")
    for row in rows:
        means = [np.nan if cell["mean"] is None else cell["mean"] for cell in row["cells"]]
        axes[0, 0].plot(columns, means, "o-", label=charts.label(row["label"]))
    axes[0, 0].set_ylabel("AUROC, %")
    axes[0, 0].legend(frameon=False, fontsize=8)
    return figure


def curves(panel: Panel, bench: Bench, tables: Any) -> Figure:
    oscr, risk = {}, {}
    for row in panel.rows:
        cell, name = panel.cell(row, {}, {}), label_of(row, bench.roles)
        sets, score = bench.sets_for(cell), cell.get("score", "msp")
        found = bench.run_for(cell, 0).scores({one: {score} for one in sets}, None)
        known, other = (found[one, score] for one in sets[:2])
        oscr[name] = detection.oscr_curve(known["score"], correct(known), other["score"])
        right = np.concatenate([correct(known), np.zeros(len(other["score"]), bool)])
        risk[name] = detection.risk_coverage_curve(
            np.concatenate([known["score"], other["score"]]), right
        )
    figure, axes = charts.grid(1, 2)
    charts.draw_curves(axes[0, 0], oscr, "Unknown images let through", "Known, passed and right")
    charts.draw_curves(axes[0, 1], risk, "All images answered", "Wrong among those")
    return figure


FIGURES: dict[str, Callable[[Panel, Bench, Any], Figure]] = {
    draw.__name__: draw for draw in (domains, augmentations, puzzle, tsne, lines, curves)
}
WITH_TABLES = frozenset({None, "lines", "curves"})
