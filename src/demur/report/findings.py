"""What a report shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.calibration.conformal import Calibration
from demur.metrics import detection
from demur.report.cards import Gallery
from demur.runtime.verdicts import Verdicts


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    verdicts: Verdicts[np.ndarray]
    labels: np.ndarray  # -1 where an image is of no known class
    features: np.ndarray  # of a sample, for the map
    feature_labels: np.ndarray
    groups: np.ndarray  # shared by near copies, and by rows of one group
    own_scores: tuple[np.ndarray, np.ndarray] | None = None  # known and unknown, by its own model

    @property
    def correct(self) -> np.ndarray:
        return self.verdicts.guess == self.labels

    @property
    def count(self) -> float:
        return detection.effective_count(self.groups)

    def interval(
        self, outcomes: np.ndarray, among: np.ndarray | None = None
    ) -> tuple[float, float]:
        """Of the share of these images with that outcome. Near copies count once."""
        rows = slice(None) if among is None else among
        count = detection.effective_count(self.groups[rows])
        return detection.share_interval(outcomes[rows].mean() * count, count) if count else (0, 1)


@dataclass(frozen=True, eq=False)
class Findings:
    title: str
    model: Mapping[str, Any]
    false_alarm: float
    calibration: Calibration
    known: Group
    unknown: list[Group]
    galleries: list[Gallery]
    mistakes: list[dict[str, str]]
    left_out: bool = False  # the unknown sets are known classes, each left out in turn
    audit: Mapping[str, Any] | None = None
    pixel_auroc: float | None = None
    is_fresh: np.ndarray | None = None  # the known images that did not set the threshold
    trained_on: int = 0  # images that were left out

    @property
    def thresholds(self) -> list[float]:
        return self.calibration.thresholds(self.false_alarm)

    @property
    def is_one_class(self) -> bool:
        return len(self.model["classes"]) == 1

    def scores(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        return group.own_scores or (self.known.verdicts.score, group.verdicts.score)
