"""Everything that a model is, and the one computation from pixels to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from demur.calibration.conformal import Calibration, finite
from demur.data.decode import Preprocess
from demur.networks.network import Classifier
from demur.scores import runner
from demur.scores.detector import Detector, Setup


@dataclass(frozen=True, eq=False)
class Parts:
    networks: Sequence[Classifier]
    classes: tuple[str, ...]
    preprocess: Preprocess
    setup: Setup
    score: str
    detector: Detector
    temperature: float
    calibration: Calibration
    false_alarm: float
    approximate: bool  # cross-fitted, so the rate is not a strict guarantee
    fitted_on: np.ndarray  # short hashes of the training images, to notice them if they return
    record: dict[str, Any] = field(default_factory=dict)  # how it was made, and what it measured

    def was_fitted_on(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(short_keys(keys), self.fitted_on)


def short_keys(keys: Sequence[str] | np.ndarray) -> np.ndarray:
    return np.array([int(key[:15], 16) for key in keys], dtype=np.int64)


class Verdicts(NamedTuple):
    probabilities: Tensor
    score: Tensor
    p_value: Tensor
    unknown: Tensor


class Judge(nn.Module):
    """uint8 NHWC pixels in, Verdicts out. Prediction and the export both run this."""

    rate: Tensor

    def __init__(self, parts: Parts, false_alarm: float, bf16: bool = False) -> None:
        super().__init__()
        parts.calibration.check(false_alarm, parts.classes)
        self.networks = cast(Sequence[Classifier], nn.ModuleList(parts.networks))
        self.detector, self.calibration = parts.detector, parts.calibration
        self.temperature, self.bf16 = parts.temperature, bf16
        device = parts.calibration.scores.device
        self.register_buffer("rate", torch.tensor(false_alarm, dtype=torch.float64, device=device))

    def forward(self, images: Tensor) -> Verdicts:
        outputs = runner.run(list(self.networks), images, self.detector.needs, self.bf16)
        logits = outputs.logits
        score = finite(self.detector(outputs), logits)
        p_value = self.calibration(score, logits.argmax(dim=1))
        probabilities = (logits / self.temperature).softmax(dim=1)
        return Verdicts(probabilities, score, p_value, p_value <= self.rate)
