"""Gathering what a report shows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.progress import say, warn
from demur.data.splits import spread_sample
from demur.data.store import Store, decode_all
from demur.metrics.records import Judged
from demur.model.model import Model
from demur.report.findings import Findings, Gallery, Group, Picture
from demur.report.page import write_page
from demur.scores.outputs import Needs
from demur.training import distributed
from demur.workflows import other_scores
from demur.workflows.extracting import Extractor
from demur.workflows.frozen_path import FrozenPath
from demur.workflows.leaving_out import Round, leave_out
from demur.workflows.network_path import NetworkPath
from demur.workflows.suspects import Suspects
from demur.workflows.trained import Trained

MOST_MAPPED = 1500
MOST_SEARCHED = 10_000  # training images among which the nearest are found
_SHOWN, _NEIGHBOURS = 6, 3
Judgements = tuple[Store, Judged]


def report_training(path: PathLike, trainer: FrozenPath | NetworkPath, trained: Trained) -> None:
    """With frozen features, leaving classes out costs seconds, so the report includes it."""
    job, rounds = trainer.images_for(trained), []
    if isinstance(trainer, FrozenPath) and len(job.classes) > 2:
        try:
            rounds = leave_out(trainer, job.classes, None, job.options.seed)
        except DemurError as error:
            warn(f"The report cannot leave classes out: {error}")
    _write(path, _left_out_findings("Training report", trained, rounds))


def report_audit(
    path: PathLike,
    whole: Trained,
    rounds: list[Round],
    figures: Mapping[str, Any],
    suspects: tuple[Suspects, Store],
) -> None:
    findings = _left_out_findings("Audit", whole, rounds)
    galleries = [*findings.galleries, *_suspect_galleries(*suspects)]
    _write(path, replace(findings, audit=figures, galleries=galleries))


def report_evaluation(
    path: PathLike,
    model: Model,
    extractor: Extractor,
    known: Judgements,
    unknown: Mapping[str, Judgements],
    rate: float,
    fit: tuple[Any, str | None],
) -> None:
    try:
        training, _ = other_scores.training_images(model.parts, *fit)
        fitted = np.flatnonzero(model.parts.was_fitted_on(training.keys))
        searched = training.subset(fitted) if len(fitted) else training
    except DemurError as error:
        warn(f"The report will show no nearest training images: {error}")
        searched = None
    gatherer = _Gatherer(model, extractor, searched)
    _write(path, gatherer.findings("Evaluation", known, unknown, rate))


def _write(path: PathLike, findings: Findings) -> None:
    if distributed.rank() == 0:
        write_page(path, findings)
        say(f"Wrote {path}.")


def _left_out_findings(title: str, whole: Trained, rounds: list[Round]) -> Findings:
    gatherer = _Gatherer(whole.model, whole.extractor, whole.split.fit, are_left_out=True)
    sets = {one.name: (gatherer.resized(one.images), one.on_scale_of(whole)) for one in rounds}
    known = whole.split.calibrate, whole.held_out
    findings = gatherer.findings(title, known, sets, whole.model.false_alarm)
    unknown = [
        replace(group, own_scores=one.ranked)
        for group, one in zip(findings.unknown, rounds, strict=True)
    ]
    return replace(findings, unknown=unknown, left_out=True)


class _Gatherer:
    def __init__(
        self, model: Model, extractor: Extractor, training: Store | None, are_left_out: bool = False
    ) -> None:
        self.model, self.extractor, self.are_left_out = model, extractor, are_left_out
        self.training = training and training.subset(spread_sample(training.labels, MOST_SEARCHED))
        self.bank = self.features(self.training) if self.training else None

    def resized(self, store: Store) -> Store:
        """`best` may choose another size in a round than for the whole model."""
        preprocess = self.model.parts.preprocess
        return store if preprocess.fits(store.pixels) else decode_all(store.dataset, preprocess)

    def features(self, store: Store) -> torch.Tensor:
        return self.extractor.all(store, Needs(), "Preparing the report").unit_features.cpu()

    def findings(
        self, title: str, known: Judgements, unknown: Mapping[str, Judgements], rate: float
    ) -> Findings:
        share = MOST_MAPPED // 2 // max(1, len(unknown))
        misses = [
            (float(judged.score[row]), self._case(store, judged, row, name))
            for name, (store, judged) in unknown.items()
            for row in np.argsort(judged.score)[: -(-_SHOWN // len(unknown))]
            if not judged.unknown[row]
        ]
        store, judged = known
        alarms = [row for row in np.argsort(-judged.score)[:_SHOWN] if judged.unknown[row]]
        galleries = [
            Gallery(
                "Worst misses",
                "Unknown images that looked most known, each beside its nearest training images.",
                [case for _, case in sorted(misses, key=lambda miss: miss[0])[:_SHOWN]],
            ),
            Gallery(
                "Worst false alarms",
                "Known images that looked most unknown, each beside its nearest training images.",
                [self._case(store, judged, row, None) for row in alarms],
            ),
        ]
        return Findings(
            title,
            self.model.info(),
            rate,
            self.model.parts.calibration.thresholds(rate),
            self._group("known", known, MOST_MAPPED // 2),
            [self._group(name, one, max(10, share)) for name, one in unknown.items()],
            galleries,
        )

    def _group(self, name: str, judgements: Judgements, most: int) -> Group:
        store, judged = judgements
        rows = spread_sample(judged.label - judged.label.min(), most)
        return Group(name, judged, self.features(store.subset(rows)).numpy(), judged.label[rows])

    def _case(self, store: Store, judged: Judged, row: int, source: str | None) -> list[Picture]:
        classes = self.model.classes
        truth = source or classes[judged.label[row]]
        caption = f"{truth}, taken for {classes[judged.guess[row]]}" if source else truth
        pictures = [_picture(store, row, caption)]
        if self.training is not None and self.bank is not None:
            similarity = (self.bank @ self.features(store.subset(np.array([row])))[0]).numpy()
            allowed = self.training.keys != store.keys[row]
            if source and self.are_left_out:
                allowed &= self.training.labels != classes.index(source)
            nearest = [other for other in np.argsort(-similarity) if allowed[other]][:_NEIGHBOURS]
            pictures += [_picture(self.training, other) for other in nearest]
        return pictures


def _picture(store: Store, row: int, caption: str | None = None) -> Picture:
    caption = caption or store.dataset.classes[store.labels[row]]
    return Picture(store.take(np.array([row]))[0], caption, store.dataset.path(row))


def _suspect_galleries(suspects: Suspects, images: Store) -> list[Gallery]:
    classes = images.dataset.classes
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
