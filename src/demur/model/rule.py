"""The one way from a network's outputs to a verdict."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.concat import joined
from demur.base.devices import exact_float32
from demur.calibration.abstention import ErrorBound, LabelSets
from demur.calibration.class_offsets import ClassOffsets
from demur.calibration.conformal import WORST_SCORE, Calibration, finite
from demur.features import runner
from demur.features.cache import FeatureCache, outputs_from
from demur.features.outputs import Needs, Outputs
from demur.model.heat import HeatMaps
from demur.networks.network import Classifier
from demur.runtime.verdicts import Verdicts
from demur.scores.ensemble import Ensemble

_RANKED_AT_ONCE = 512


class Evidence(NamedTuple):
    """What a rule is calibrated on, and decides from."""

    scores: Tensor  # (N,)
    logits: Tensor  # (N, classes)

    @classmethod
    def of(cls, detector: Ensemble, outputs: Outputs) -> "Evidence":
        with exact_float32(outputs.device):
            raw, logits = detector.raw_and_logits(outputs)
            return cls(finite(detector.combine(raw), logits), logits)

    def rows(self, rows: np.ndarray) -> "Evidence":
        return Evidence(self.scores[rows], self.logits[rows])

    def less(self, class_offsets: ClassOffsets | None) -> "Evidence":
        if class_offsets is None:
            return self
        lowered = self.scores - class_offsets(self.logits)
        return Evidence(torch.where(self.scores < WORST_SCORE, lowered, self.scores), self.logits)

    def calibration(self, per_class: bool = False, confidence: float | None = None) -> Calibration:
        guesses, classes = self.logits.argmax(dim=1), self.logits.shape[1]
        return Calibration(self.scores, guesses, classes, per_class, confidence)


class DecisionRule(nn.Module):
    """`predict`, `evaluate`, `audit`, the export and the server all decide with this."""

    rate: Tensor

    def __init__(
        self,
        detector: Ensemble,
        temperature: float,
        calibration: Calibration,
        false_alarm: float,
        class_offsets: ClassOffsets | None,
        error_bound: ErrorBound | None = None,
        label_sets: LabelSets | None = None,
    ) -> None:
        super().__init__()
        self.detector, self.calibration, self.class_offsets = detector, calibration, class_offsets
        self.temperature, self.false_alarm = temperature, false_alarm
        self.error_bound, self.label_sets = error_bound, label_sets
        rate = calibration.table.new_tensor(false_alarm)
        self.register_buffer("rate", rate, persistent=False)

    def changed(self, **changes: Any) -> "DecisionRule":
        arguments = {
            name: getattr(self, name) for name in inspect.signature(DecisionRule).parameters
        }
        return DecisionRule(**{**arguments, **changes})

    def at_rate(self, false_alarm: float | None, classes: Sequence[str]) -> "DecisionRule":
        rate = self.false_alarm if false_alarm is None else false_alarm
        self.calibration.check(rate, classes)
        return self.changed(false_alarm=float(rate))

    @property
    def thresholds(self) -> list[float]:
        return self.calibration.thresholds(self.false_alarm)

    def forward(self, scores: Tensor, logits: Tensor) -> Verdicts[Tensor]:
        scores = Evidence(scores, logits).less(self.class_offsets).scores
        p_value = self.calibration(scores, logits.argmax(dim=1))
        probabilities = (logits / self.temperature).softmax(dim=1)
        verdicts = Verdicts(probabilities, scores, p_value, p_value <= self.rate)
        if self.error_bound is not None:
            verdicts.unsure = self.error_bound.doubts(probabilities, p_value) & ~verdicts.unknown
        if self.label_sets is not None:
            verdicts.label_set = self.label_sets(probabilities)
        return verdicts

    def decide(self, evidence: Evidence) -> Verdicts[np.ndarray]:
        """As `forward`, for any number of images."""
        pieces = zip(*(column.split(_RANKED_AT_ONCE) for column in evidence), strict=True)
        names = self(*(column[:0] for column in evidence)).columns()
        columns = joined(([*self(*piece).columns().values()] for piece in pieces), len(evidence[0]))
        return Verdicts(**dict(zip(names, columns, strict=True))).numpy()


class Judge(nn.Module):
    """Networks and a rule as one module: uint8 NHWC pixels in, Verdicts out."""

    def __init__(
        self,
        networks: Sequence[Classifier],
        rule: DecisionRule,
        bf16: bool = False,
        caches: Sequence[FeatureCache] = (),
        heat: HeatMaps | None = None,
    ) -> None:
        super().__init__()
        self.networks = cast(Sequence[Classifier], nn.ModuleList(networks))
        self.rule, self.bf16, self.caches, self.heat = rule, bf16, caches, heat

    def forward(self, images: Tensor) -> Verdicts[Tensor]:
        return self.verdicts(self.outputs(images))

    def verdicts(self, outputs: Outputs) -> Verdicts[Tensor]:
        verdicts = self.rule(*Evidence.of(self.rule.detector, outputs))
        if self.heat is not None:
            verdicts.heat_map = self.heat(outputs)
        return verdicts

    def outputs(self, images: Tensor, *also: Needs) -> Outputs:
        for_heat = [] if self.heat is None else [self.heat.patches.needs]
        needs = Needs.union([self.rule.detector.needs, *for_heat, *also])
        if not (self.caches and needs.features_suffice):
            return runner.run(list(self.networks), images, needs, self.bf16)
        pixels = images.cpu().numpy()
        return outputs_from(
            lambda index, view: self.caches[index].of_batch(pixels, view), self.networks, needs
        )
