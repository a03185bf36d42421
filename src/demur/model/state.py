"""Everything that a model is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.base.options import TrainOptions
from demur.calibration.conformal import Calibration
from demur.data.decode import Preprocess
from demur.model.rule import DecisionRule
from demur.networks.network import Classifier
from demur.scores.adjusted import Adjusted
from demur.scores.detector import Detector, TestViews

FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class ModelState:
    networks: Sequence[Classifier]
    classes: tuple[str, ...]
    preprocess: Preprocess
    views: TestViews
    score: str
    rule: DecisionRule
    approximate: bool  # cross-fitted, so the rate is not a strict guarantee
    fitted_on: np.ndarray  # short hashes of the training images, to notice them if they return
    record: dict[str, Any]  # how it was made, and what it measured
    format_version: int = FORMAT_VERSION  # of the file that it came from

    @property
    def options(self) -> TrainOptions:
        """Those that it was trained with."""
        return TrainOptions.gather(self.record.get("options", {}))

    @property
    def adjustments(self) -> list[str]:
        return list(self.detector.adjustments) if isinstance(self.detector, Adjusted) else []

    @property
    def allowances(self) -> dict[str, float]:
        """The classes whose scores are lowered, and by how much."""
        offsets = [] if self.rule.allowance is None else self.rule.allowance.offsets.tolist()
        return {name: offset for name, offset in zip(self.classes, offsets, strict=False) if offset}

    def was_fitted_on(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(short_keys(keys), self.fitted_on)

    # Programs read these through `Model.parts`.
    @property
    def setup(self) -> TestViews:
        return self.views

    @property
    def detector(self) -> Detector:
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
