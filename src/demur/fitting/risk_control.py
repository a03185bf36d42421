"""Setting a rule's bound on errors and its label sets, from labelled held-out images."""

import math
from dataclasses import dataclass

import numpy as np

from demur.base.errors import DemurError
from demur.calibration import abstention
from demur.calibration.abstention import USUAL_CONFIDENCE, ErrorBound, LabelSets
from demur.calibration.conformal import images_needed
from demur.calibration.splits import counted_rows, independent_rows
from demur.datasets.store import DecodedImages
from demur.model.rule import DecisionRule
from demur.runtime.verdicts import Verdicts

_USUAL_BOUNDS = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3)


@dataclass(frozen=True)
class Promises:
    false_alarm: float
    max_error: float | None = None
    coverage: float | None = None
    confidence: float = USUAL_CONFIDENCE

    @property
    def needs(self) -> dict[str, int]:
        """The calibration images that each takes at the very least."""
        needs = {}
        if self.max_error is not None:
            answers = abstention.answers_needed(self.max_error, self.confidence)
            what = f"--max-error {self.max_error:g} with {self.confidence:.0%} confidence"
            needs[what] = math.ceil(answers / (1 - self.false_alarm))
        if self.coverage is not None:
            needs[f"--coverage {self.coverage:g}"] = images_needed(round(1 - self.coverage, 12))
        return needs

    def check(self, count: int, of_what: str = "calibration images") -> None:
        for what, needed in self.needs.items():
            if count < needed:
                raise DemurError(
                    f"{what} needs at least {needed} {of_what}, and there are {max(0, count)}. "
                    "Add images, or ask for less."
                )

    def added_to(
        self, rule: DecisionRule, held_out: Verdicts[np.ndarray], images: DecodedImages
    ) -> DecisionRule:
        label_sets, rows = None, counted_rows(images)
        self.check(len(rows), "distinct calibration images")
        if self.coverage is not None:
            of_true_class = held_out.probabilities[rows, images.labels[rows]]
            least = abstention.least_probability(np.nan_to_num(of_true_class), self.coverage)
            label_sets = LabelSets(self.coverage, least)
        return rule.changed(error_bound=self._bound(held_out, images), label_sets=label_sets)

    def _bound(self, held_out: Verdicts[np.ndarray], images: DecodedImages) -> ErrorBound | None:
        if self.max_error is None:
            return None
        rows = independent_rows(images)
        rows = rows[~held_out.unknown[rows]]
        confidences, is_wrong = held_out.confidence[rows], (held_out.guess != images.labels)[rows]

        def cut(max_error: float) -> float:
            return abstention.least_confidence(confidences, is_wrong, max_error, self.confidence)

        least = cut(self.max_error)
        unsure = float(np.mean(~held_out.unknown & (held_out.confidence < least)))
        bound = ErrorBound(self.max_error, self.confidence, least, self.false_alarm, unsure)
        if not bound.answers_any:
            possible = [one for one in _USUAL_BOUNDS if one > self.max_error and cut(one) <= 1]
            instead = f" These can show --max-error {possible[0]:g}." if possible else ""
            raise DemurError(
                f"{len(rows)} distinct images, {is_wrong.sum()} of them named wrongly, cannot show "
                f"--max-error {self.max_error:g}, so the model would answer nothing. It takes "
                f"{abstention.answers_needed(self.max_error, self.confidence)} with no mistake; "
                f"add images, or ask for less.{instead}"
            )
        return bound
