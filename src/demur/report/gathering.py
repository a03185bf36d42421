"""Gathering what a report shows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from demur.analysis.left_out import Round, leave_out, with_room_in_val
from demur.analysis.suspects import Suspects
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.messages import say, warn
from demur.data.splits import spread_sample
from demur.data.store import DecodedImages
from demur.fitting import refit
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.strategy import FitResult, Strategy
from demur.model.model import Model
from demur.model.rule import DecisionRule
from demur.report.findings import Findings, Gallery, Group, Picture
from demur.report.page import write_page
from demur.runtime.verdicts import Verdicts
from demur.training import distributed

MOST_MAPPED = 1500
MOST_SEARCHED = 10_000  # training images among which the nearest are found
_SHOWN, _NEIGHBOURS = 6, 3
Judgements = tuple[DecodedImages, Verdicts[np.ndarray]]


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
    galleries = [*findings.galleries, *_suspect_galleries(suspects)]
    _write(path, replace(findings, audit=figures, galleries=galleries))


def report_evaluation(
    path: PathLike,
    model: Model,
    extractor: Extractor,
    known: Judgements,
    unknown: Mapping[str, Judgements],
    rule: DecisionRule,
    fit: tuple[Any, str | None],
) -> None:
    try:
        training, _ = refit.training_images(model.parts, *fit)
        fitted = np.flatnonzero(model.parts.was_fitted_on(training.keys))
        searched = training.subset(fitted) if len(fitted) else training
    except DemurError as error:
        warn(f"The report will show no nearest training images: {error}")
        searched = None
    gatherer = _Gatherer(model, extractor, searched)
    _write(path, gatherer.findings("Evaluation", known, unknown, rule))


def _write(path: PathLike, findings: Findings) -> None:
    if distributed.rank() == 0:
        write_page(path, findings)
        say(f"Wrote {path}.")


def _left_out_findings(title: str, whole: FitResult, rounds: list[Round]) -> Findings:
    gatherer = _Gatherer(whole.model, whole.extractor, whole.split.fit, are_left_out=True)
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
        misses = [
            (float(verdicts.score[row]), self._case(store, verdicts, row, name))
            for name, (store, verdicts) in unknown.items()
            for row in np.argsort(verdicts.score)[: -(-_SHOWN // len(unknown))]
            if not verdicts.unknown[row]
        ]
        store, verdicts = known
        alarms = [row for row in np.argsort(-verdicts.score)[:_SHOWN] if verdicts.unknown[row]]
        galleries = [
            Gallery(
                "Worst misses",
                "Unknown images that looked most known, each beside its nearest training images.",
                [case for _, case in sorted(misses, key=lambda miss: miss[0])[:_SHOWN]],
            ),
            Gallery(
                "Worst false alarms",
                "Known images that looked most unknown, each beside its nearest training images.",
                [self._case(store, verdicts, row, None) for row in alarms],
            ),
        ]
        return Findings(
            title,
            self.model.info(),
            rule.false_alarm,
            rule.thresholds,
            self._group("known", known, store.labels, MOST_MAPPED // 2),
            [
                self._group(name, one, np.full(len(one[0]), -1), max(10, share))
                for name, one in unknown.items()
            ],
            galleries,
        )

    def _group(self, name: str, judgements: Judgements, labels: np.ndarray, most: int) -> Group:
        store, verdicts = judgements
        rows = spread_sample(labels - labels.min(), most)
        return Group(
            name, verdicts, labels, self.features(store.subset(rows)).numpy(), labels[rows]
        )

    def _case(
        self, store: DecodedImages, verdicts: Verdicts[np.ndarray], row: int, source: str | None
    ) -> list[Picture]:
        classes = self.model.classes
        truth = source or classes[store.labels[row]]
        caption = f"{truth}, taken for {classes[verdicts.guess[row]]}" if source else truth
        pictures = [_picture(store, row, caption)]
        if self.training is not None and self.bank is not None:
            similarity = (self.bank @ self.features(store.subset(np.array([row])))[0]).numpy()
            allowed = self.training.keys != store.keys[row]
            if source and self.are_left_out:
                allowed &= self.training.labels != classes.index(source)
            nearest = [other for other in np.argsort(-similarity) if allowed[other]][:_NEIGHBOURS]
            pictures += [_picture(self.training, other) for other in nearest]
        return pictures


def _picture(store: DecodedImages, row: int, caption: str | None = None) -> Picture:
    caption = caption or store.dataset.classes[store.labels[row]]
    return Picture(store.take(np.array([row]))[0], caption, store.dataset.path(row))


def _suspect_galleries(suspects: Suspects) -> list[Gallery]:
    images, classes = suspects.images, suspects.images.dataset.classes
    return [
        Gallery(
            "Copies with conflicting labels",
            "The same pixels under different classes.",
            [[_picture(images, row) for row in rows[:4]] for rows in suspects.conflicts[:12]],
        ),
        Gallery(
            "Most likely mislabelled",
            "A head fitted without the image is sure of another class.",
            [
                [
                    _picture(
                        images, row, f"{classes[images.labels[row]]}, looks like {classes[guess]}"
                    )
                ]
                for row, guess, _ in suspects.mislabelled
            ],
        ),
        Gallery(
            "Most out of place",
            "The training images that look most unknown when they are left out.",
            [[_picture(images, row)] for row in suspects.out_of_place],
        ),
    ]
