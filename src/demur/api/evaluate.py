"""Measuring a model on known and unknown images."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from demur.base.devices import explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.text import listing, reading_as
from demur.data.dataset import Dataset
from demur.data.sources import Data, open_labelled, open_unlabelled
from demur.data.store import DecodedImages, decode_all
from demur.fitting import refit
from demur.fitting.features import Extractor
from demur.metrics.records import Figures, known_figures, skipped_files, unknown_figures
from demur.model.model import Model, load
from demur.model.rule import DecisionRule
from demur.runtime.verdicts import Verdicts

_FEWER = "Ask for fewer scores at once"


@sparing_the_host()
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
    encoding: str | None = None,
) -> Figures:
    """Measure accuracy, calibration and detection.

    Args:
        model: a Model, or its file.
        known: labelled DATA of the model's classes; of a folder with train/ and test/, the latter.
        unknown: DATA of other things: one set, a list of paths, or a dict from names to sets.
        score: further scores to measure, or `all`.
        fit: the DATA to fit those on; by default the training data that the model recorded.
        false_alarm: in place of the model's rate.
        report: where to write an HTML report.
        data_root: where benchmark sets lie.
        encoding: of tables, if not detected.

    Returns:
        The figures of `demur evaluate --json`.
    """
    model = model if isinstance(model, Model) else load(model)
    state = model.parts
    own, rule = state.score, state.rule.at_rate(false_alarm, state.classes)
    check_writable(report)
    names = refit.names_for(state, score)
    with reading_as(encoding):
        known_set = open_labelled(known, "test", data_root, classes=state.classes)
        unknown_sets = _named_sets(unknown, data_root)
    if (known_set.labels_among(state.classes) < 0).all():
        raise DemurError(
            f"None of the known set's classes ({listing(list(known_set.classes))}) is one of "
            f"the model's ({listing(model.classes)}). Classes match by name."
        )

    extractor, rules = Extractor.of(model), {own: rule}
    with explaining_out_of_memory(f"{_FEWER}, or use --device cpu.", on_cpu=f"{_FEWER}."):
        if others := [name for name in names if name != own]:
            training = refit.training_images(state, fit, data_root)
            rules |= refit.fit_scores(state, extractor, others, training, rule.false_alarm)
        everything = decode_all(known_set, state.preprocess)
        sets = {name: decode_all(one, state.preprocess) for name, one in unknown_sets.items()}
        on_all = _judge(extractor, rules, everything)
        on_unknown = {name: _judge(extractor, rules, images) for name, images in sets.items()}

    is_known = everything.dataset.labels_among(state.classes) >= 0
    known_images = everything.among(state.classes)
    if not is_known.any():
        raise DemurError("None of the known images of the model's classes can be read.")
    if seen := state.was_fitted_on(everything.keys).sum():
        warn(f"{seen} of the known images were trained on, which flatters every figure.")

    def detection(name: str) -> dict[str, Any]:
        on_known, labels = on_all[name].rows(is_known), known_images.labels
        return {key: unknown_figures(on_known, labels, by[name]) for key, by in on_unknown.items()}

    figures = Figures(
        **known_figures(on_all[own].rows(is_known), known_images.labels),
        score=own,
        false_alarm=rule.false_alarm,
        known_images=len(known_images),
        unknown=detection(own),
        scores={name: detection(name) for name in names},
        classes_not_in_model=_strangers(everything, is_known, on_all[own].unknown),
        skipped=skipped_files(s for one in (everything, *sets.values()) for s in one.skipped),
    )
    if report is not None:
        from demur.report.gathering import report_evaluation

        judged = {name: (images, on_unknown[name][own]) for name, images in sets.items()}
        judged_known = known_images, on_all[own].rows(is_known)
        report_evaluation(report, model, extractor, judged_known, judged, rule, (fit, data_root))
    return figures


def _judge(
    extractor: Extractor, rules: dict[str, DecisionRule], images: DecodedImages
) -> dict[str, Verdicts[np.ndarray]]:
    evidence = extractor.evidence({name: rule.detector for name, rule in rules.items()}, images)
    return {name: rule.decide(evidence[name]) for name, rule in rules.items()}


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


def _strangers(
    images: DecodedImages, is_known: np.ndarray, unknown: np.ndarray
) -> dict[str, dict[str, float]]:
    found = {}
    for label in np.unique(images.labels[~is_known]):
        caught = unknown[images.labels == label]
        found[images.dataset.classes[label]] = {
            "images": len(caught),
            "caught": float(caught.mean()),
        }
    if found:
        warn(
            f"Left out of the figures, as the model lacks them: the classes {listing(list(found))}."
        )
    return found
