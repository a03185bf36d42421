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
from demur.model.seen import SeenImages, short_keys
from demur.model.sources import WITHHELD, ExampleFiles, public_record
from demur.model.training_features import TrainingFeatures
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
    fitted_on: SeenImages
    calibrated_on: SeenImages  # held out, to set the threshold and the temperature
    record: dict[str, Any]  # how it was made, and what it measured
    is_private: bool = True  # its file and its `info` show no picture and no path
    format_version: int = FORMAT_VERSION  # of the file that it came from
    held_out: HeldOut | None = None
    examples: Examples | None = None
    heat: HeatMaps | None = None
    training_features: TrainingFeatures | None = None  # to fit a frozen model's score again
    training_patches: TrainingFeatures | None = None  # and the patch bank of `heat`

    @property
    def options(self) -> TrainOptions:
        """Those that it was trained with."""
        stored = self.record["options"]
        return TrainOptions.gather({name: one for name, one in stored.items() if one != WITHHELD})

    @property
    def shown_record(self) -> dict[str, Any]:
        return public_record(self) if self.is_private else self.record

    @property
    def is_one_class(self) -> bool:
        return len(self.classes) == 1

    @property
    def is_teachable(self) -> bool:
        return (self.training_patches if self.is_one_class else self.training_features) is not None

    @property
    def adjustments(self) -> list[str]:
        return [word for name, word in _ADJUSTMENTS.items() if self.detector.spec.has(name)]

    @property
    def score(self) -> str:
        return self.detector.spec.name

    @property
    def allowances(self) -> dict[str, float]:
        """The classes whose scores are lowered, and by how much."""
        offsets = (
            [] if self.rule.class_offsets is None else self.rule.class_offsets.offsets.tolist()
        )
        return {name: offset for name, offset in zip(self.classes, offsets, strict=False) if offset}

    @property
    def threshold(self) -> float | dict[str, float]:
        found, per_class = self.rule.thresholds, self.calibration.per_class
        return dict(zip(self.classes, found, strict=True)) if per_class else found[0]

    def info(self) -> dict[str, Any]:
        rule, record = self.rule, dict(self.shown_record)
        architectures = [network.spec.backbone or "custom" for network in self.networks]
        if WITHHELD in record.get("backbones", ()):
            record["backbones"] = architectures
        if record.get("backbone") == WITHHELD:
            record["backbone"] = architectures[0]
        return {
            "format_version": self.format_version,
            "classes": list(self.classes),
            "backbone": architectures[0],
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
            "teachable": self.is_teachable,
            "private": self.is_private,
            **record,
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

    def example_files(self) -> ExampleFiles:
        return ExampleFiles(self)

    def was_fitted_on(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(short_keys(keys), self.fitted_on.keys)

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
