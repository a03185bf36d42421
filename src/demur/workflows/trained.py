"""A finished model, with what the audit and the report need to know of how it was made."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.data.splits import Split
from demur.data.store import Store
from demur.metrics.records import Judged, known_figures
from demur.model.model import Model
from demur.model.parts import Parts, short_keys
from demur.scores.detector import Setup
from demur.workflows.cross_fitting import CrossFit
from demur.workflows.extracting import Extractor
from demur.workflows.job import Job
from demur.workflows.scoring import Scored, Scorer, score_one

_NOT_RECORDED = ("checkpoint", "resume", "log", "tensorboard", "quiet", "cache")


@dataclass(frozen=True, eq=False)
class Trained:
    model: Model
    extractor: Extractor
    split: Split  # under cross-fitting its parts are all the same images
    held_out: Judged  # the verdicts on split.calibrate
    cross_fit: CrossFit | None = None

    def judge(self, store: Store, labels: np.ndarray | None = None) -> Judged:
        scorer = Scorer.of(self.model.parts)
        return scorer.judge(score_one(self.extractor, scorer.detector, store), labels)

    def judge_like_held_out(self, store: Store, rows: np.ndarray | None = None) -> Judged:
        """Under cross-fitting, by the fold models that judged the held-out images at `rows`, or
        else at rows spread over them. The final model has seen more, and finds all less strange."""
        parts = self.model.parts
        if self.cross_fit is None or not parts.approximate:
            return self.judge(store)
        if rows is None:
            rows = np.linspace(0, len(self.held_out) - 1, len(store)).astype(int)
        outputs = self.extractor.all(store, parts.detector.needs, store.dataset.name)
        return Scorer.of(parts).judge(self.cross_fit.score_versions(parts.score, outputs, rows))


def assemble(
    job: Job,
    extractor: Extractor,
    split: Split,
    score: tuple[str, Setup],
    calibrated: tuple[Scorer, Scored],
    details: dict[str, Any],
    cross_fit: CrossFit | None = None,
) -> Trained:
    scorer, scored = calibrated
    judged = scorer.judge(scored, split.calibrate.labels)
    figures = known_figures(judged)
    approximate = split.calibrate is split.fit
    tuned = 0 if split.tune is split.fit else len(split.tune)
    skipped = job.images.skipped + (job.validation.skipped if job.validation else ())
    record = {
        "recipe": job.choice.recipe,
        "why": job.choice.why,
        "pretrained": job.choice.is_pretrained,
        **details,
        "data": job.origin,
        "images": {
            "fit": len(split.fit),
            "tune": tuned,
            "calibrate": len(split.calibrate),
            "held_out": 0 if approximate else tuned + len(split.calibrate),
            "skipped": len(skipped),
        },
        "accuracy": figures["accuracy"],
        "ece": figures["ece"],
        "seconds": round(time.monotonic() - job.started, 1),
        "options": {k: v for k, v in job.options.as_dict().items() if k not in _NOT_RECORDED},
    }
    parts = Parts(
        extractor.networks,
        job.classes,
        job.preprocess,
        score[1],
        score[0],
        scorer.detector,
        scorer.temperature,
        scorer.calibration,
        scorer.false_alarm,
        approximate,
        short_keys(split.fit.keys),
        record,
    )
    return Trained(Model(parts), extractor, split, judged, cross_fit)
