"""Fitting, tuning and calibrating scores on held-out images, and judging images with them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from demur.calibration.conformal import WORST_SCORE, Calibration, finite
from demur.calibration.temperature import fit_temperature
from demur.data.splits import Split, spread_sample
from demur.data.store import Store
from demur.metrics.records import Judged
from demur.model.parts import Parts
from demur.scores.detector import Detector
from demur.scores.outputs import Needs
from demur.workflows.extracting import Extractor

MOST_FITTED = 50_000  # training images that a score is fitted on; the cap of the neighbour bank
MOST_TUNED = 1000


@dataclass(frozen=True)
class Scored:
    scores: Tensor
    logits: Tensor

    @property
    def guesses(self) -> Tensor:
        return self.logits.argmax(dim=1)

    @property
    def is_finite(self) -> bool:
        return bool((self.scores < WORST_SCORE).all())


@dataclass(frozen=True)
class Scorer:
    """A detector with all that turns its scores into verdicts."""

    detector: Detector
    temperature: float
    calibration: Calibration
    false_alarm: float

    @classmethod
    def of(cls, parts: Parts) -> "Scorer":
        return cls(parts.detector, parts.temperature, parts.calibration, parts.false_alarm)

    @classmethod
    def calibrated(
        cls, detector: Detector, temperature: float, held_out: Scored, false_alarm: float
    ) -> "Scorer":
        calibration = Calibration(held_out.scores, held_out.guesses, held_out.logits.shape[1])
        return cls(detector, temperature, calibration, false_alarm)

    def judge(self, scored: Scored, labels: np.ndarray | None = None) -> Judged:
        p_value = self.calibration.p_values(scored.scores, scored.guesses).numpy()
        confidence = (scored.logits / self.temperature).softmax(dim=1).amax(dim=1).nan_to_num(0)
        return Judged(
            scored.scores.cpu().numpy(),
            p_value,
            p_value <= self.false_alarm,
            scored.guesses.cpu().numpy(),
            confidence.cpu().numpy(),
            np.full(len(p_value), -1) if labels is None else labels,
        )


@torch.no_grad()
def score_all(
    extractor: Extractor, detectors: Mapping[str, Detector], store: Store
) -> dict[str, Scored]:
    needs = Needs.union([detector.needs for detector in detectors.values()])
    found: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in detectors}
    for outputs, _ in extractor.batches(store, needs, f"Scoring {store.dataset.name}"):
        for name, detector in detectors.items():
            logits = outputs.select(detector.needs).logits
            found[name].append((finite(detector.score(outputs), logits), logits))
    return {name: Scored(*map(torch.cat, zip(*rows, strict=True))) for name, rows in found.items()}


def score_one(extractor: Extractor, detector: Detector, store: Store) -> Scored:
    return score_all(extractor, {"": detector}, store)[""]


@torch.no_grad()
def fit_on_split(
    extractor: Extractor, detectors: Mapping[str, Detector], split: Split, false_alarm: float
) -> dict[str, tuple[Scorer, Scored]]:
    """Each detector's Scorer, and its scores of the calibration images."""
    if learners := [detector for detector in detectors.values() if detector.fits]:
        sample = split.fit.subset(spread_sample(split.fit.labels, MOST_FITTED))
        labels, needs = (
            extractor.labels(sample.labels),
            Needs.union([d.fit_needs for d in learners]),
        )
        for outputs, rows in extractor.batches(sample, needs, "Fitting the score"):
            for detector in learners:
                detector.observe(outputs.select(detector.fit_needs).pruned(), labels[rows])
        for detector in learners:
            detector.finish()
    tune = split.tune.subset(spread_sample(split.tune.labels, MOST_TUNED))
    outputs = extractor.all(tune, Needs.union([d.tune_needs for d in detectors.values()]), "Tuning")
    temperatures = {}
    for name, detector in detectors.items():
        seen = outputs.select(detector.tune_needs)
        detector.tune(seen)
        temperatures[name] = fit_temperature(seen.logits, extractor.labels(tune.labels))
    return {
        name: (Scorer.calibrated(detectors[name], temperatures[name], held, false_alarm), held)
        for name, held in score_all(extractor, detectors, split.calibrate).items()
    }
