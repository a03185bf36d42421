"""Measuring a model on known and unknown images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from demur.base.devices import explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.progress import warn
from demur.base.text import listing
from demur.data.dataset import Dataset
from demur.data.sources import Data, open_labelled, open_unlabelled
from demur.data.store import Store, decode_all
from demur.metrics.records import Figures, Judged, known_figures, unknown_figures
from demur.model.model import Model, load
from demur.workflows import other_scores
from demur.workflows.extracting import Extractor
from demur.workflows.scoring import Scorer, score_all


def evaluate(
    model: Model | PathLike,
    known: Data,
    unknown: Mapping[str, Data] | Sequence[Data] | Data = (),
    *,
    score: str | Sequence[str] | None = None,
    fit: Data = None,
    false_alarm: float | None = None,
    report: PathLike | None = None,
    data_root: str | None = None,
) -> Figures:
    """The figures of `demur evaluate --json`. `score` names further scores to measure, or `all`;
    they are fitted on `fit`, by default the training data that the model recorded."""
    model = model if isinstance(model, Model) else load(model)
    parts = model.parts
    rate = parts.false_alarm if false_alarm is None else false_alarm
    parts.calibration.check(rate, parts.classes)
    check_writable(report)
    names = other_scores.names_for(parts, score)
    datasets = open_labelled(known, "test", data_root), _named_sets(unknown, data_root)
    labels_of_all = datasets[0].labels_among(parts.classes)
    if (labels_of_all < 0).all():
        raise DemurError(
            f"None of the known set's classes ({listing(list(datasets[0].classes))}) is one of "
            f"the model's ({listing(model.classes)}). Classes match by name."
        )
    extractor, scorers = (
        Extractor.of(model),
        {parts.score: replace(Scorer.of(parts), false_alarm=rate)},
    )
    with explaining_out_of_memory("Ask for fewer scores at once, or use --device cpu."):
        if others := [name for name in names if name != parts.score]:
            training = other_scores.training_images(parts, fit, data_root)
            scorers |= other_scores.fit_scores(parts, extractor, others, training, rate)
        everything = decode_all(datasets[0], parts.preprocess)
        stores = {name: decode_all(found, parts.preprocess) for name, found in datasets[1].items()}
        labels = everything.dataset.labels_among(parts.classes)
        on_all = _judge(extractor, scorers, everything, labels)
        on_unknown = {name: _judge(extractor, scorers, store) for name, store in stores.items()}
    rows = np.flatnonzero(labels >= 0)
    if not len(rows):
        raise DemurError("None of the known images of the model's classes can be read.")
    on_known = {name: judged.rows(rows) for name, judged in on_all.items()}
    if seen := parts.was_fitted_on(everything.keys).sum():
        warn(f"{seen} of the known images were trained on, which flatters every figure.")

    def detection(name: str) -> dict[str, Any]:
        return {key: unknown_figures(on_known[name], by[name]) for key, by in on_unknown.items()}

    figures = Figures(
        **known_figures(on_known[parts.score]),
        score=parts.score,
        false_alarm=rate,
        known_images=len(rows),
        unknown=detection(parts.score),
        scores={name: detection(name) for name in names},
        classes_not_in_model=_strangers(everything, labels, on_all[parts.score]),
        skipped=skipped_files(everything, *stores.values()),
    )
    if report is not None:
        from demur.workflows.reporting import report_evaluation

        sets = {name: (store, on_unknown[name][parts.score]) for name, store in stores.items()}
        known_set = everything.subset(rows), on_known[parts.score]
        report_evaluation(report, model, extractor, known_set, sets, rate, (fit, data_root))
    return figures


def skipped_files(*stores: Store) -> list[dict[str, str]]:
    return [{"path": path, "error": error} for store in stores for path, error in store.skipped]


def _judge(
    extractor: Extractor, scorers: dict[str, Scorer], store: Store, labels: np.ndarray | None = None
) -> dict[str, Judged]:
    scored = score_all(extractor, {name: one.detector for name, one in scorers.items()}, store)
    return {name: scorers[name].judge(found, labels) for name, found in scored.items()}


def _named_sets(unknown: Data, data_root: str | None) -> dict[str, Dataset]:
    if isinstance(unknown, Mapping):
        return {str(name): open_unlabelled(data, data_root) for name, data in unknown.items()}
    is_list = isinstance(unknown, list | tuple)
    if not (is_list and all(isinstance(data, str | os.PathLike | Dataset) for data in unknown)):
        unknown = [unknown]
    sets: dict[str, Dataset] = {}
    for data in unknown:
        dataset = open_unlabelled(data, data_root)
        name = dataset.name if dataset.name not in sets else str(data)
        if name in sets:
            raise DemurError(f"The unknown set '{name}' is given twice.")
        sets[name] = dataset
    return sets


def _strangers(store: Store, labels: np.ndarray, judged: Judged) -> dict[str, dict[str, float]]:
    found = {}
    for index in np.unique(store.labels[labels < 0]):
        rows = store.labels == index
        caught = float(judged.unknown[rows].mean())
        found[store.dataset.classes[index]] = {"images": int(rows.sum()), "caught": caught}
    if found:
        warn(
            f"Left out of the figures, as the model lacks them: the classes {listing(list(found))}."
        )
    return found
