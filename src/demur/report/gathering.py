"""Gathering what a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from demur.analysis.audit.flaws import Search
from demur.analysis.audit.left_out import Round, leave_out, with_room_in_val
from demur.analysis.audit.suspects import MOST_LISTED, Suspects
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.messages import warn
from demur.calibration.splits import spread_sample, units
from demur.datasets.store import DecodedImages
from demur.datasets.unlabelled import long_name
from demur.fitting import refit
from demur.fitting.features import Extractor, Judgements
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import groups_in
from demur.fitting.strategy import FitResult, Strategy
from demur.images.decode import Preprocess
from demur.metrics.records import mistakes
from demur.model.model import Model
from demur.model.rule import DecisionRule
from demur.report.cards import Gallery, Picture
from demur.report.findings import Findings, Group
from demur.report.page import write_page
from demur.runtime.verdicts import Verdicts
from demur.training import distributed

MOST_MAPPED = 1500
MOST_SEARCHED = 10_000  # training images among which the nearest are found
_SHOWN, _NEIGHBOURS, _MOST_DOUBTED = 6, 3, 48


def report_training(
    path: PathLike, strategy: Strategy, inputs: TrainingInputs, whole: FitResult
) -> None:
    """Where leaving classes out costs seconds, the report includes it."""
    rounds = []
    if strategy.refits_quickly and len(inputs.classes) > 2:
        try:
            rounds = leave_out(strategy, with_room_in_val(inputs))
        except DemurError as error:
            warn(f"The report cannot leave classes out: {error}")
    _write(path, _left_out_findings("Training report", whole, rounds))


def report_audit(
    path: PathLike,
    whole: FitResult,
    rounds: list[Round],
    figures: Mapping[str, Any],
    suspects: Suspects,
) -> None:
    findings = _left_out_findings("Audit", whole, rounds)
    galleries = [*findings.galleries, *_suspect_galleries(suspects, whole.model.preprocess)]
    _write(path, replace(findings, audit=figures, galleries=galleries))


def report_flaws(
    path: PathLike, whole: FitResult, figures: Mapping[str, Any], searches: Mapping[str, Search]
) -> None:
    findings, preprocess = _left_out_findings("Audit", whole, []), whole.model.preprocess
    examples = [
        [_picture(one.example, preprocess.without_region, 0, name)]
        for name, one in searches.items()
    ]
    galleries = [
        Gallery("Planted flaws", "The smallest that was found, or else the largest.", examples),
        Gallery(
            "Left out as not good",
            "These score far above the other images.",
            [[_picture(one, preprocess, 0)] for one in whole.strays[:_MOST_DOUBTED]],
            len(whole.strays),
            [one.dataset.path(0) for one in whole.strays],
        ),
    ]
    _write(path, replace(findings, audit=figures, galleries=[*galleries, *findings.galleries]))


def report_evaluation(
    path: PathLike,
    model: Model,
    extractor: Extractor,
    known: Judgements,
    unknown: Mapping[str, Judgements],
    rule: DecisionRule,
    fit: tuple[Any, str | None],
    pixel_auroc: float | None,
    is_fresh: np.ndarray,
    trained_on: int,
) -> None:
    training = None if model.state.is_one_class else _training_images(model, *fit)
    named = dict(zip(_set_names(unknown), unknown.values(), strict=True))
    findings = _Gatherer(model, extractor, training).findings("Evaluation", known, named, rule)
    _write(
        path, replace(findings, pixel_auroc=pixel_auroc, is_fresh=is_fresh, trained_on=trained_on)
    )


def _training_images(model: Model, data: Any, data_root: str | None) -> DecodedImages | None:
    try:
        training, _ = refit.training_images(model.state, data, data_root)
    except DemurError as error:
        warn(f"The report will show no nearest training images: {error}")
        return None
    fitted = np.flatnonzero(model.state.was_fitted_on(training.keys))
    return training.subset(fitted) if len(fitted) else training


def _set_names(sets: Mapping[str, Judgements]) -> list[str]:
    names = [long_name(name, images.dataset) for name, (images, _) in sets.items()]
    return names if len(set(names)) == len(names) else list(sets)


def _write(path: PathLike, findings: Findings) -> None:
    if distributed.rank() == 0:
        write_page(path, findings)


def _left_out_findings(title: str, whole: FitResult, rounds: list[Round]) -> Findings:
    training = None if whole.model.state.is_one_class else whole.split.fit
    gatherer = _Gatherer(whole.model, whole.extractor, training, are_left_out=True)
    sets = {one.name: (one.images, one.on_scale_of(whole)) for one in rounds}
    known = whole.split.calibrate, whole.held_out
    findings = gatherer.findings(title, known, sets, whole.fitted.rule)
    unknown = [
        replace(group, own_scores=(one.known_scores, one.new_scores))
        for group, one in zip(findings.unknown, rounds, strict=True)
    ]
    return replace(findings, unknown=unknown, left_out=True)


class _Gatherer:
    def __init__(
        self,
        model: Model,
        extractor: Extractor,
        training: DecodedImages | None,
        are_left_out: bool = False,
    ) -> None:
        self.model, self.extractor, self.are_left_out = model, extractor, are_left_out
        self.training = training and training.subset(spread_sample(training.labels, MOST_SEARCHED))
        self.bank = self.features(self.training) if self.training else None

    def features(self, store: DecodedImages) -> torch.Tensor:
        return self.extractor.features(store).cpu()

    def findings(
        self, title: str, known: Judgements, unknown: Mapping[str, Judgements], rule: DecisionRule
    ) -> Findings:
        share = MOST_MAPPED // 2 // max(1, len(unknown))
        return Findings(
            title,
            self.model.info(),
            rule.false_alarm,
            rule.calibration,
            self._group("known", known, known[0].labels, MOST_MAPPED // 2),
            [
                self._group(name, one, np.full(len(one[0]), -1), max(10, share))
                for name, one in unknown.items()
            ],
            self._galleries(known, unknown),
            mistakes(known[1], known[0], self.model.classes),
        )

    def _galleries(self, known: Judgements, unknown: Mapping[str, Judgements]) -> list[Gallery]:
        beside = ", each beside its nearest training images." if self.training else "."
        galleries = [
            self._gallery(
                "Worst misses",
                f"Unknown images that looked most known{beside}",
                list(unknown.items()),
                flagged=False,
            ),
            self._gallery(
                "Worst false alarms",
                f"Known images that looked most unknown{beside}",
                [(None, known)],
                flagged=True,
            ),
        ]
        if (is_wrong := known[1].guess != known[0].labels).any():
            rows = sorted(np.flatnonzero(is_wrong), key=lambda row: -known[1].confidence[row])
            cases = [self._case(*known, int(row), None, says_guess=True) for row in rows[:_SHOWN]]
            about = f"Known images that were most surely taken for another class{beside}"
            galleries.append(Gallery("Worst confusions", about, cases, len(rows)))
        if known[1].heat_map is not None:
            about = "The highest scores. Yellow and red mark places unlike any known image's."
            galleries.insert(0, self._gallery("Caught", about, list(unknown.items()), flagged=True))
        return galleries

    def _gallery(
        self,
        title: str,
        explanation: str,
        sets: Sequence[tuple[str | None, Judgements]],
        flagged: bool,
    ) -> Gallery:
        """The images with that verdict that are farthest from the threshold, of every set."""
        ranked, total = [], 0
        for name, (store, verdicts) in sets:
            rows = np.flatnonzero(verdicts.unknown == flagged)
            order = -verdicts.score if flagged else verdicts.score
            farthest = sorted(rows, key=order.__getitem__)[: -(-_SHOWN // len(sets))]
            for place, row in enumerate(farthest):
                ranked.append(((place, order[row]), (store, verdicts, int(row), name)))
            total += len(rows)
        ranked.sort(key=lambda one: one[0])
        return Gallery(title, explanation, [self._case(*one) for _, one in ranked[:_SHOWN]], total)

    def _group(self, name: str, judgements: Judgements, labels: np.ndarray, most: int) -> Group:
        store, verdicts = judgements
        copies = store.near_duplicates
        groups = units(store, groups_in(store, labels - labels.min()) if copies is None else copies)
        if self.model.state.is_one_class:  # its report has no map
            return Group(name, verdicts, labels, np.zeros((0, 0)), labels[:0], groups)
        rows = spread_sample(labels - labels.min(), most)
        features = self.features(store.subset(rows)).numpy()
        return Group(name, verdicts, labels, features, labels[rows], groups)

    def _case(
        self,
        store: DecodedImages,
        verdicts: Verdicts[np.ndarray],
        row: int,
        source: str | None,
        says_guess: bool = False,
    ) -> list[Picture]:
        classes = self.model.classes
        truth = source or classes[store.labels[row]]
        is_taken = says_guess or (source and len(classes) > 1 and not verdicts.unknown[row])
        caption = f"{truth}, taken for {classes[verdicts.guess[row]]}" if is_taken else truth
        preprocess, path = self.model.preprocess, store.dataset.path(row)
        pictures = [_picture(store, preprocess, row, caption)]
        if verdicts.heat_map is not None:
            image, patches = store.dataset.source(row), verdicts.heat_map[row]
            pictures.append(Picture.of_heat(image, preprocess, path, patches))
        if self.training is not None and self.bank is not None:
            similarity = (self.bank @ self.features(store.subset(np.array([row])))[0]).numpy()
            allowed = self.training.keys != store.keys[row]
            if source and self.are_left_out:
                allowed &= self.training.labels != classes.index(source)
            nearest = [other for other in np.argsort(-similarity) if allowed[other]][:_NEIGHBOURS]
            pictures += [_picture(self.training, preprocess, other) for other in nearest]
        return pictures


def _picture(
    store: DecodedImages, preprocess: Preprocess, row: int, caption: str | None = None
) -> Picture:
    caption = caption or store.dataset.classes[store.labels[row]]
    return Picture.of(store.dataset.source(row), preprocess, caption, store.dataset.path(row))


def _suspect_galleries(suspects: Suspects, preprocess: Preprocess) -> list[Gallery]:
    images, classes = suspects.images, suspects.images.dataset.classes
    picture = partial(_picture, images, preprocess)

    def doubted(row: int, guess: int, chance: float) -> list[Picture]:
        label = classes[images.labels[row]]
        return [picture(row, f"labelled {label}; {chance:.0%} likely {classes[guess]}")]

    return [
        Gallery(
            "Copies with conflicting labels",
            "The same pixels under different classes.",
            [list(map(picture, rows[:4])) for rows in suspects.conflicts[:MOST_LISTED]],
            len(suspects.conflicts),
        ),
        Gallery(
            "Most likely mislabelled",
            "A model fitted without the image prefers another class.",
            [doubted(*suspect) for suspect in suspects.mislabelled[:_MOST_DOUBTED]],
            len(suspects.mislabelled),
            [images.dataset.path(row) for row, _, _ in suspects.mislabelled],
        ),
        Gallery(
            "Most out of place",
            "The training images that look most unknown when they are left out.",
            [[picture(row)] for row in suspects.out_of_place],
            len(images),
        ),
    ]
