"""Everything that a model is."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from demur.base.options import TrainOptions
from demur.calibration.conformal import Calibration
from demur.features import runner
from demur.images.decode import Preprocess
from demur.model.heat import HeatMaps
from demur.model.reference import Examples, HeldOut
from demur.model.rule import DecisionRule
from demur.networks.network import Classifier
from demur.scores.corrections import CORRUPTION, OUTLIERS
from demur.scores.detector import TestViews
from demur.scores.ensemble import Ensemble
from demur.scores.registry import frozen_count

FORMAT_VERSION = 3
_ADJUSTMENTS = {CORRUPTION: "wear", OUTLIERS: "rejects"}  # as `info` calls these terms


@dataclass(frozen=True, eq=False)
class ModelState:
    networks: Sequence[Classifier]
    classes: tuple[str, ...]
    preprocess: Preprocess
    views: TestViews
    rule: DecisionRule
    approximate: bool  # cross-fitted, so the rate is not a strict guarantee
    fitted_on: np.ndarray  # short hashes of the training images, to notice them if they return
    record: dict[str, Any]  # how it was made, and what it measured
    format_version: int = FORMAT_VERSION  # of the file that it came from
    held_out: HeldOut | None = None  # version 1 has none of these three
    examples: Examples | None = None
    heat: HeatMaps | None = None

    @property
    def options(self) -> TrainOptions:
        """Those that it was trained with."""
        return TrainOptions.gather(self.record.get("options", {}))

    @property
    def is_one_class(self) -> bool:
        return len(self.classes) == 1

    @property
    def adjustments(self) -> list[str]:
        return [word for name, word in _ADJUSTMENTS.items() if self.detector.spec.has(name)]

    @property
    def score(self) -> str:
        return self.detector.spec.name

    @property
    def allowances(self) -> dict[str, float]:
        """The classes whose scores are lowered, and by how much."""
        offsets = [] if self.rule.allowance is None else self.rule.allowance.offsets.tolist()
        return {name: offset for name, offset in zip(self.classes, offsets, strict=False) if offset}

    @property
    def threshold(self) -> float | dict[str, float]:
        found, per_class = self.rule.thresholds, self.calibration.per_class
        return dict(zip(self.classes, found, strict=True)) if per_class else found[0]

    def info(self) -> dict[str, Any]:
        rule = self.rule
        return {
            "format_version": self.format_version,
            "classes": list(self.classes),
            "backbone": self.networks[0].spec.backbone or "custom",
            "networks": [network.spec.as_dict() for network in self.networks],
            "preprocess": self.preprocess.as_dict(),
            "score": self.score,
            "score_spec": self.detector.spec.as_dict(),
            "views": len(runner.passes_for(self.detector.needs))
            // (frozen_count(self.networks) or 1),
            "adjustments": self.adjustments,
            "allowances": self.allowances,
            "temperature": self.temperature,
            "false_alarm": self.false_alarm,
            "threshold": self.threshold,
            "calibration_images": len(self.calibration.scores),
            "approximate": self.approximate,
            "confidence": self.calibration.confidence,
            "least_false_alarm": self.calibration.least_false_alarm,
            "error_bound": rule.error_bound and asdict(rule.error_bound),
            "label_sets": rule.label_sets and asdict(rule.label_sets),
            "heat_maps": self.heat is not None,
            "pictures": 0 if self.examples is None else len(self.examples.pictures),
            **self.record,
        }

    @property
    def gives(self) -> tuple[str, ...]:
        rule = self.rule
        has = {
            "unsure": rule.error_bound,
            "label_set": rule.label_sets,
            "heat_map": self.heat,
        }
        return tuple(name for name, part in has.items() if part is not None)

    def was_fitted_on(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(short_keys(keys), self.fitted_on)

    @property
    def detector(self) -> Ensemble:
        return self.rule.detector

    @property
    def calibration(self) -> Calibration:
        return self.rule.calibration

    @property
    def temperature(self) -> float:
        return self.rule.temperature

    @property
    def false_alarm(self) -> float:
        return self.rule.false_alarm


def short_keys(keys: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.array([int(key[:15], 16) for key in keys], dtype=np.int64)
