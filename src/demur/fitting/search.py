"""`best` on photos: trying backbones, readouts and scores by leaving classes out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from demur.base.progress import progress
from demur.calibration import splits
from demur.features.outputs import Outputs
from demur.fitting.cross_fit import FoldModel, Makers, fit_heads, needs_of
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.metrics.detection import auroc
from demur.networks.backbones.timm_backbone import Readout

LEAST_GAIN = 0.003  # of AUROC, before a later candidate displaces an earlier one
_MOST_TRIALS = 8
_MOST_TRIAL_IMAGES = 3000


class Member(NamedTuple):
    backbone: str
    readout: Readout


class Candidate(NamedTuple):
    members: tuple[Member, ...]
    score: str


Trials = list[tuple[np.ndarray, np.ndarray]]  # known and new images' scores, for each left out


def try_candidates(
    inputs: TrainingInputs,
    members: Sequence[Member],
    makers: Makers,
    extractor_of: Callable[[Member], Extractor],
) -> dict[Candidate, float]:
    """Each one's mean AUROC for catching a class that it was fitted without: every member alone,
    and then the sums of two with different backbones."""
    options = inputs.options
    sample = inputs.images.subset(splits.spread_sample(inputs.images.labels, _MOST_TRIAL_IMAGES))
    folds = splits.folds(sample, options.folds, options.seed)
    found: dict[Candidate, Trials] = {}
    with progress("Trying candidates", len(members)) as advance:
        for member in members:
            outputs = extractor_of(member).all(sample, needs_of(makers), "Features")
            by_score = _leave_classes_out(outputs, sample.labels, folds, makers, options.seed)
            found |= {Candidate((member,), score): trials for score, trials in by_score.items()}
            advance(1)
    for score in makers:
        if sum_of := _best_of_each_backbone(found, score):
            trials = zip(*(found[Candidate((member,), score)] for member in sum_of), strict=True)
            found[Candidate(sum_of, score)] = [_added(trial) for trial in trials]
    return {candidate: _mean_auroc(trials) for candidate, trials in found.items()}


def pick(results: dict[Candidate, float], usual: Candidate) -> Candidate:
    """The best, unless it gains too little over the usual one to be more than chance."""
    best = max(results, key=lambda candidate: results[candidate])
    return best if results[best] >= results[usual] + LEAST_GAIN else usual


def _best_of_each_backbone(found: dict[Candidate, Trials], score: str) -> tuple[Member, ...]:
    rivals = defaultdict(list)
    for candidate in found:
        if candidate.score == score:
            rivals[candidate.members[0].backbone].append(candidate)
    best = (max(group, key=lambda one: _mean_auroc(found[one])) for group in rivals.values())
    return tuple(candidate.members[0] for candidate in best) if len(rivals) > 1 else ()


def _added(trial: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    scaled = [(known / (known.std() or 1), new / (known.std() or 1)) for known, new in trial]
    known, new = (np.sum(side, axis=0) for side in zip(*scaled, strict=True))
    return known, new


def _mean_auroc(trials: Trials) -> float:
    return float(np.mean([auroc(known, new) for known, new in trials]))


@torch.no_grad()
def _leave_classes_out(
    outputs: Outputs, labels: np.ndarray, folds: np.ndarray, makers: Makers, seed: int
) -> dict[str, Trials]:
    found = defaultdict(list)
    left_out = np.random.default_rng(seed).permutation(labels.max() + 1)[:_MOST_TRIALS]
    for trial, unknown in enumerate(left_out):
        # Two of the five folds are held out, and each trial takes the next two.
        is_held = (folds + trial) % (folds.max() + 1) < max(1, folds.max() // 2)
        is_new = labels == unknown
        masks = ~is_new & ~is_held, ~is_new & is_held, is_new
        if not all(mask.any() for mask in masks):
            continue
        fitted, known, new = (outputs.rows(torch.from_numpy(mask)) for mask in masks)
        classes, targets = np.unique(labels[masks[0]], return_inverse=True)
        own = torch.from_numpy(targets).to(fitted.joined_features.device)
        model = FoldModel.on(fitted, own, fit_heads(fitted, own, len(classes)), makers)
        for name, detector in model.detectors.items():
            of_known, of_new = model.raw(name, known)[0], model.raw(name, new)[0]
            detector.set_scales(of_known)
            scores = detector.combine(of_known), detector.combine(of_new)
            found[name].append((scores[0].cpu().numpy(), scores[1].cpu().numpy()))
    return found
