"""How far a model of this data can be trusted, from known images alone."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demur.base.errors import DemurError
from demur.base.files import PathLike, check_writable
from demur.base.progress import quiet, say
from demur.data import splits
from demur.data.corruptions import CORRUPTIONS, corrupt
from demur.data.dataset import Dataset
from demur.data.sources import Data
from demur.data.store import Store, decode_all
from demur.metrics.records import Figures, known_figures
from demur.scores.registry import make_detector
from demur.workflows.cross_fitting import CrossFit, needs_of
from demur.workflows.evaluate import skipped_files
from demur.workflows.job import Job
from demur.workflows.leaving_out import leave_out
from demur.workflows.suspects import Suspects, find_suspects, refit
from demur.workflows.train import gather_options, path_for, running
from demur.workflows.trained import Trained

_MOST_CORRUPTED = 500
_SHARE_CORRUPTED = 0.08  # three more passes over this share keep the audit near one training
_MOST_REFITTED = 10_000


def audit(
    data: Data,
    *,
    most_classes: int | None = None,
    report: PathLike | None = None,
    config: PathLike | None = None,
    **options: Any,
) -> Figures:
    """The figures of `demur audit --json`. The options are those of `train`."""
    settings, outliers = gather_options(options, config)
    if most_classes is not None and most_classes < 1:
        raise DemurError("most_classes must be at least 1.")
    check_writable(report)
    settings = replace(settings, checkpoint=None, resume=False, log=None, tensorboard=None)
    with running(data, settings, outliers) as job:
        if len(job.classes) < 3:
            raise DemurError("An audit needs three classes: one to leave out, two to train on.")
        skipped = skipped_files(job.images, *filter(None, [job.validation]))
        path = path_for(job)
        whole = path.fit()
        job = path.images_for(whole)
        rounds = leave_out(path, job.classes, most_classes, settings.seed)
        by_class = {one.name: one.figures(job.classes) for one in rounds}
        mean = {k: float(np.mean([c[k] for c in by_class.values()])) for k in ("auroc", "caught")}
        suspects = find_suspects(whole, job.images, settings.seed)
        by_order = _false_alarms_by_order(job, whole)
        corrupted, count = _false_alarms_when_corrupted(job, whole)
        sample = "" if len(rounds) == len(job.classes) else f", a sample of the {len(job.classes)}"
        figures = Figures(
            verdict=(
                f"At {settings.false_alarm * 100:g}% false alarms it catches {mean['caught']:.0%} "
                f"of a class that it has never seen (AUROC {mean['auroc']:.1%}; the mean of "
                f"{len(rounds)} classes{sample})."
            ),
            **mean,
            classes=by_class,
            sampled=bool(sample),
            false_alarm=settings.false_alarm,
            **known_figures(whole.held_out),
            recipe=job.choice.recipe,
            score=whole.model.parts.score,
            folds=by_order,
            corruptions=corrupted,
            corruption_images=count,
            warnings=_warnings(by_order, len(job.images)),
            **_named(suspects, job.images),
            skipped=skipped,
        )
        if report is not None:
            from demur.workflows.reporting import report_audit

            report_audit(report, whole, rounds, figures, (suspects, job.images))
    return figures


def _false_alarms_by_order(job: Job, whole: Trained) -> dict[str, float]:
    """Against a threshold from random folds. Folds in file order keep neighbouring files, which
    are often near copies, from vouching for each other."""
    images = job.images.subset(splits.spread_sample(job.images.labels, _MOST_REFITTED))
    parts, seed, rate = whole.model.parts, job.options.seed, job.options.false_alarm

    def cross_fit(order: str) -> CrossFit:
        if whole.cross_fit is None:
            return refit(whole, images, order, seed)
        makers = {parts.score: partial(make_detector, parts.score, parts.setup)}
        outputs = whole.extractor.all(images, needs_of(makers), "Extracting features")
        labels, folds = whole.extractor.labels(images.labels), splits.folds(images, order, seed)
        return CrossFit(
            outputs, labels, folds, len(job.classes), makers, whole.cross_fit.final.head
        )

    shuffled, ordered = cross_fit("random"), cross_fit("ordered")
    name = next(iter(shuffled.final.detectors))
    scorer, scored = shuffled.calibrate(name, rate)
    ordered.final = shuffled.final  # so that both are on the scale of that threshold
    in_order = ordered.score_versions(name, ordered.outputs, np.arange(len(images)))
    return {
        "random": float(scorer.judge(scored).unknown.mean()),
        "ordered": float(scorer.judge(in_order).unknown.mean()),
    }


def _warnings(by_order: dict[str, float], count: int) -> list[str]:
    usual, ordered = by_order["random"], by_order["ordered"]
    noise = math.sqrt(max(usual, 1 / count) * (1 - usual) / count)
    if ordered < max(1.75 * usual, usual + 3 * noise):
        return []
    return [
        f"Folds in file order give {ordered:.0%} false alarms against {usual:.0%} for random "
        "folds. Neighbouring files are near copies, or the images drift, so new images will "
        "raise more alarms than asked. Give related images a group and train with --folds "
        "group, or use --folds ordered."
    ]


def _false_alarms_when_corrupted(job: Job, whole: Trained) -> tuple[dict[str, float], int]:
    held, parts = whole.split.calibrate, whole.model.parts
    most = min(_MOST_CORRUPTED, max(20, round(_SHARE_CORRUPTED * len(job.images))))
    rows = splits.spread_sample(held.labels, most, job.options.seed)
    rates = {"unchanged": float(whole.held_out.unknown[rows].mean())}
    say(f"Trying {len(rows)} images under {', '.join(CORRUPTIONS)}.")
    for name in CORRUPTIONS:
        with quiet():
            store = decode_all(Dataset.of(name, corrupt(held.take(rows), name)), parts.preprocess)
            rates[name] = float(whole.judge_like_held_out(store, rows).unknown.mean())
    return rates, len(rows)


def _named(suspects: Suspects, images: Store) -> dict[str, Any]:
    classes = images.dataset.classes

    def entry(row: int) -> dict[str, Any]:
        return {"path": images.dataset.path(row), "label": classes[images.labels[row]]}

    return {
        "conflicts": [[entry(row) for row in rows] for rows in suspects.conflicts],
        "mislabelled": [
            {**entry(row), "looks_like": classes[guess], "confidence": sure}
            for row, guess, sure in suspects.mislabelled
        ],
        "out_of_place": [entry(row) for row in suspects.out_of_place],
    }
