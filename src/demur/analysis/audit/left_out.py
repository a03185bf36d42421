"""Would it catch a kind it has never seen? Each known class plays the unknown in turn."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.base.messages import quiet, say
from demur.base.progress import progress
from demur.calibration.conformal import images_needed
from demur.calibration.splits import LEAST_TUNE
from demur.datasets.store import DecodedImages
from demur.fitting.inputs import TrainingInputs
from demur.fitting.strategy import FitResult, Strategy
from demur.metrics.detection import auroc
from demur.metrics.records import mistaken_for
from demur.runtime.verdicts import Verdicts

MOST_QUICK_ROUNDS, MOST_SLOW_ROUNDS = 20, 3


@dataclass(frozen=True, eq=False)
class Round:
    """One class, as a model that was fitted without it sees it."""

    name: str
    images: DecodedImages
    verdicts: Verdicts[np.ndarray]  # with the classes numbered as in the whole model
    known_scores: np.ndarray  # of the other classes' held-out images
    new_scores: np.ndarray  # from the same models as those, so that the two can be ranked

    def figures(self, classes: tuple[str, ...]) -> dict[str, Any]:
        return {
            "auroc": auroc(self.known_scores, self.new_scores),
            "caught": float(self.verdicts.unknown.mean()),
            "mistaken_for": mistaken_for(self.verdicts, classes),
            "images": len(self.images),
        }

    def on_scale_of(self, whole: FitResult) -> Verdicts[np.ndarray]:
        """Each round has its own model. Matching the quantiles of known images, threshold to
        threshold, puts its scores beside the whole model's without changing a verdict."""
        levels, scores = np.linspace(0, 1, 101), self.verdicts.score.astype(np.float64)
        ours, theirs = (np.quantile(s, levels) for s in (self.known_scores, whole.held_out.score))
        stretch = theirs.std() / max(ours.std(), 1e-12)
        beyond_the_known = scores - scores.clip(ours[0], ours[-1])
        moved = np.interp(scores, ours, theirs) + beyond_the_known * stretch
        threshold = whole.fitted.rule.thresholds[0]
        above = np.nextafter(np.float32(threshold), np.float32(np.inf))
        moved = np.where(self.verdicts.unknown, moved.clip(min=above), moved.clip(max=threshold))
        return self.verdicts.changed(score=moved)


def with_room_in_val(inputs: TrainingInputs) -> TrainingInputs:
    """Without val/, if it could not set the threshold once its largest class is left out."""
    held = inputs.validation
    if held is None:
        return inputs
    left = len(np.unique(held.keys)) - np.bincount(held.labels, minlength=1).max()
    if left >= images_needed(inputs.options.false_alarm) + LEAST_TUNE:
        return inputs
    say("val/ is too small to leave classes out, so training images set those thresholds.")
    return replace(inputs, validation=None)


def leave_out(strategy: Strategy, inputs: TrainingInputs, most: int | None = None) -> list[Round]:
    count, seed = len(inputs.classes), inputs.options.seed
    most = most or (MOST_QUICK_ROUNDS if strategy.refits_quickly else MOST_SLOW_ROUNDS)
    chosen = np.sort(np.random.default_rng(seed).permutation(count)[:most])
    if len(chosen) < count:
        say(f"Leaving out a sample of {len(chosen)} of the {count} classes (seed {seed}).")
    if not strategy.refits_quickly:
        say("Each class left out takes a training run of its own.")
    rounds = []
    with progress("Leaving classes out", len(chosen)) as advance:
        for label in chosen.tolist():
            with quiet(warnings_too=True):  # the whole model has given them
                rounds.append(_round(strategy, inputs, label))
            advance(1)
    return rounds


def _round(strategy: Strategy, inputs: TrainingInputs, label: int) -> Round:
    name = inputs.classes[label]
    result = strategy.fit(inputs.without(name))
    images = inputs.images.among([name])
    verdicts = result.judge(images)
    ranked = result.judge_like_held_out(images) if result.is_approximate else verdicts
    renumbered = verdicts.changed(probabilities=np.insert(verdicts.probabilities, label, 0, 1))
    return Round(name, images, renumbered, result.held_out.score, ranked.score)
