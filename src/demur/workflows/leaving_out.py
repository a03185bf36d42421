"""Would it catch a kind it has never seen? Each known class plays the unknown in turn."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.base.progress import progress, quiet, say
from demur.data.store import Store
from demur.metrics.detection import auroc
from demur.metrics.records import Judged
from demur.workflows.frozen_path import FrozenPath
from demur.workflows.network_path import NetworkPath
from demur.workflows.trained import Trained

MOST_FROZEN, MOST_TRAINED = 20, 3


@dataclass(frozen=True, eq=False)
class Round:
    name: str
    images: Store
    known: Judged  # held-out images of the other classes
    unknown: Judged  # with guesses numbered as in the whole model
    ranked: tuple[np.ndarray, np.ndarray]  # known and unknown scores from like models, for AUROC

    def figures(self, classes: tuple[str, ...]) -> dict[str, Any]:
        return {
            "auroc": auroc(*self.ranked),
            "caught": float(self.unknown.unknown.mean()),
            "mistaken_for": self.unknown.mistaken_for(classes),
            "images": len(self.images),
        }

    def on_scale_of(self, whole: Trained) -> Judged:
        """Each round has its own model. Matching the quantiles of known images, threshold to
        threshold, puts its scores beside the whole model's without changing a verdict."""
        levels, scores = np.linspace(0, 1, 101), self.unknown.score.astype(np.float64)
        ours, theirs = (np.quantile(s, levels) for s in (self.known.score, whole.held_out.score))
        stretch = theirs.std() / max(ours.std(), 1e-12)
        moved = (
            np.interp(scores, ours, theirs) + (scores - scores.clip(ours[0], ours[-1])) * stretch
        )
        threshold = whole.model.parts.calibration.thresholds(whole.model.false_alarm)[0]
        above = np.nextafter(np.float32(threshold), np.float32(np.inf))
        moved = np.where(self.unknown.unknown, moved.clip(min=above), moved.clip(max=threshold))
        return replace(self.unknown, score=moved)


def leave_out(
    path: FrozenPath | NetworkPath, classes: tuple[str, ...], most: int | None, seed: int
) -> list[Round]:
    is_frozen = isinstance(path, FrozenPath)
    most = most or (MOST_FROZEN if is_frozen else MOST_TRAINED)
    chosen = np.sort(np.random.default_rng(seed).permutation(len(classes))[:most])
    if len(chosen) < len(classes):
        say(f"Leaving out a sample of {len(chosen)} of the {len(classes)} classes (seed {seed}).")
    if not is_frozen:
        say("Each class left out takes a training run of its own.")
    rounds = []
    with progress("Leaving classes out", len(chosen)) as advance:
        for index in chosen.tolist():
            with quiet():
                trained = path.fit(left_out=classes[index])
                images = path.images_for(trained).images.among([classes[index]])
                judged = trained.judge(images)
                ranked = trained.held_out.score, trained.judge_like_held_out(images).score
            judged = replace(judged, guess=judged.guess + (judged.guess >= index))
            rounds.append(Round(classes[index], images, trained.held_out, judged, ranked))
            advance(1)
    return rounds
