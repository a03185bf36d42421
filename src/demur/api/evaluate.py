"""Measuring a model on known and unknown images."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from demur.analysis.pixels import PixelCounts, pixel_counts
from demur.base.devices import explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import say, warn
from demur.base.outputs import check_outputs
from demur.base.text import listing
from demur.datasets.ground_truth import masks_of
from demur.datasets.resolve import Data, resolve
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.unlabelled import named_sets
from demur.fitting import refit
from demur.fitting.features import Extractor, Judgements
from demur.fitting.fingerprints import with_fingerprints
from demur.metrics.records import (
    Figures,
    known_figures,
    mistakes,
    promise_figures,
    skipped_files,
    unknown_figures,
)
from demur.model.model import Model, as_model
from demur.model.rule import DecisionRule
from demur.model.seen import OUTLIER, SeenImages, Traces
from demur.model.sources import reading_for, recalled
from demur.runtime.verdicts import Verdicts

_FEWER = "Ask for fewer scores at once"


@listing_options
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
    **options: Unpack[DataKwargs],
) -> Figures:
    """Measure accuracy, calibration and detection.

    Training images, and copies of them, are left out. Images that set the model's threshold do not
    count towards its false alarms, wrong answers or coverage.

    Args:
        model: a Model, or its file.
        known: labelled DATA of the model's classes; of a folder with train/ and test/, the latter.
            For a one-class model, any other classes in it are unknown sets.
        unknown: DATA of other things: one set, a list of paths, or a dict from names to sets.
        score: further scores to measure, or `all`.
        fit: the DATA to fit those on; by default the training data that the model recorded.
        false_alarm: in place of the model's rate.
        report: where to write an HTML report.

    Returns:
        The figures of `demur evaluate --json`.
    """
    model = as_model(model)
    state = with_fingerprints(model.state)
    own, rule = state.score, state.rule.at_rate(false_alarm, state.classes)
    check_outputs(report=report)
    names = refit.names_for(state, score)
    reading = reading_for(recalled(state).record, state.classes, data_keywords(options))
    known_set = resolve(known, reading, state.classes).labelled("test")
    unknown_sets = named_sets(unknown, reading)
    if (known_set.labels_among(state.classes) < 0).all():
        raise DemurError(
            f"None of the known set's classes ({listing(list(known_set.classes))}) is one of "
            f"the model's ({listing(model.classes)}). Classes match by name."
        )

    extractor, rules, flattered = Extractor.of(model), {own: rule}, list[str]()
    with explaining_out_of_memory(f"{_FEWER}, or use --device cpu.", on_cpu=f"{_FEWER}."):
        everything = decode_all(known_set, state.preprocess)
        sets = {name: decode_all(one, state.preprocess) for name, one in unknown_sets.items()}
        skipped = skipped_files(s for one in (everything, *sets.values()) for s in one.skipped)
        if state.is_one_class:
            faults = _faults(everything, state.classes).items()
            sets = {f"{known_set.name}/{k}" if k in sets else k: one for k, one in faults} | sets
            everything = everything.among(state.classes)
            if not len(everything):
                raise DemurError("None of the good images can be read.")
        listed = len(everything) + sum(map(len, sets.values()))
        labels = everything.dataset.labels_among(state.classes)
        everything = _unseen(state.fitted_on, everything, labels, "known images")
        sets = {
            name: _unseen(state.fitted_on, one, np.full(len(one), OUTLIER), f"images of '{name}'")
            for name, one in sets.items()
        }
        trained_on = listed - len(everything) - sum(map(len, sets.values()))
        if others := [name for name in names if name != own]:
            images, validation = refit.training_images(state, fit, reading.data_root)
            training = refit.without_tested(state, images, [everything, *sets.values()]), validation
            rules |= refit.fit_scores(state, extractor, others, training, rule.false_alarm)
            flattered = refit.calibrated_on_seen(state, others, training, rule.false_alarm)
        on_all = _judge(model, extractor, rules, everything)
        on_unknown = {name: _judge(model, extractor, rules, one) for name, one in sets.items()}

    is_known = everything.dataset.labels_among(state.classes) >= 0
    known_images = everything.among(state.classes)
    if not is_known.any():
        raise DemurError("None of the known images of the model's classes can be read.")
    is_fresh = ~state.calibrated_on.recognises(Traces.of(known_images), known_images.labels)
    if flattered:
        say(f"For {listing(flattered)}, the known images set the threshold behind `caught`.")

    def detection(name: str) -> dict[str, Any]:
        on_known, found = on_all[name].rows(is_known), {}
        for key, by in on_unknown.items():
            found[key] = unknown_figures(on_known, known_images.labels, by[name])
            if name in flattered:
                threshold = np.quantile(on_known.score, 1 - rule.false_alarm, method="higher")
                found[key]["caught"] = float((by[name].score > threshold).mean())
        return found

    judged_known = known_images, on_all[own].rows(is_known)
    judged = {name: (images, on_unknown[name][own]) for name, images in sets.items()}
    figures = Figures(
        **known_figures(judged_known[1], known_images.labels)
        | promise_figures(judged_known[1], known_images.labels, is_fresh),
        score=own,
        false_alarm=rule.false_alarm,
        one_class=state.is_one_class,
        known_images=len(known_images),
        seen={"trained_on": trained_on, "set_threshold": int((~is_fresh).sum())},
        unknown=detection(own),
        scores={name: detection(name) for name in names},
        classes_not_in_model=_classes_not_in_model(everything, is_known, on_all[own].unknown),
        mistakes=mistakes(judged_known[1], known_images, state.classes),
        skipped=skipped,
    )
    if state.is_one_class and judged:
        faulty = Verdicts.joined([verdicts for _, verdicts in judged.values()])
        pooled = unknown_figures(judged_known[1], known_images.labels, faulty)
        figures |= {"auroc": pooled["auroc"], "caught": pooled["caught"]}
    if state.heat is not None and any(any(masks_of(one.dataset)) for one in sets.values()):
        _add_pixel_figures(figures, model, judged_known, judged)
    if report is not None:
        from demur.report.gathering import report_evaluation

        sources, pixel_auroc = (fit, reading.data_root), figures.get("pixel_auroc")
        report_evaluation(
            report,
            model,
            extractor,
            judged_known,
            judged,
            rule,
            sources,
            pixel_auroc,
            is_fresh,
            trained_on,
        )
    return figures


def _unseen(
    seen: SeenImages, images: DecodedImages, labels: np.ndarray, what: str
) -> DecodedImages:
    is_seen = seen.recognises(Traces.of(images), labels)
    if not is_seen.any():
        return images
    is_wanted = labels >= 0 if (labels >= 0).any() else np.ones(len(labels), bool)
    if is_seen[is_wanted].all():
        raise DemurError(
            f"The model was trained on all the {what}, or on copies of them. Give images that it "
            "has not seen."
        )
    example = images.dataset.path(int(is_seen.argmax()))
    say(f"Left out {is_seen.sum():,} {what} that are training images or copies, such as {example}.")
    return images.subset(np.flatnonzero(~is_seen))


def _judge(
    model: Model, extractor: Extractor, rules: dict[str, DecisionRule], images: DecodedImages
) -> dict[str, Verdicts[np.ndarray]]:
    state, judged = model.state, {}
    if state.heat is not None:
        evidence, _, distances = extractor.observed(state.detector, images, state.heat)
        assert distances is not None
        maps = state.heat.of(distances).cpu().numpy()
        judged[state.score] = rules[state.score].decide(evidence).changed(heat_map=maps)
    if others := {name: rule.detector for name, rule in rules.items() if name not in judged}:
        found = extractor.evidence(others, images)
        judged |= {name: rules[name].decide(found[name]) for name in others}
    return judged


def _faults(images: DecodedImages, good: Sequence[str]) -> dict[str, DecodedImages]:
    sets = {name: images.among([name]) for name in images.dataset.classes_not_among(good)}
    return {name: one for name, one in sets.items() if len(one)}


def _add_pixel_figures(
    figures: Figures, model: Model, known: Judgements, unknown: Mapping[str, Judgements]
) -> None:
    def counts(judgements: Judgements, is_good: bool = False) -> PixelCounts:
        images, verdicts = judgements
        assert verdicts.heat_map is not None
        return pixel_counts(images.dataset, verdicts.heat_map, model.preprocess, is_good)

    good, by_set = counts(known, is_good=True), {name: counts(one) for name, one in unknown.items()}
    for name, found in by_set.items():
        figures["unknown"][name]["pixel_auroc"] = (good + found).auroc
    figures["pixel_auroc"] = sum(by_set.values(), good).auroc


def _classes_not_in_model(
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
