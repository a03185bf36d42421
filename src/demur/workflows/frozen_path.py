"""The pretrained path: a frozen backbone, features extracted once, then a head and a score."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from demur.base.devices import use_bf16
from demur.base.progress import progress, say
from demur.data import splits
from demur.data.splits import Split
from demur.metrics.detection import auroc
from demur.networks.network import Network, NetworkSpec
from demur.networks.timm_backbone import LAST_FOUR, WITH_PATCHES
from demur.scores.detector import Setup
from demur.scores.outputs import Needs, Outputs
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.training.linear_head import fit_head
from demur.workflows import budget
from demur.workflows.cross_fitting import CrossFit, Fit, Makers, needs_of
from demur.workflows.extracting import Extractor
from demur.workflows.feature_cache import FeatureCache
from demur.workflows.job import Job, check_enough
from demur.workflows.scoring import Scorer, fit_on_split, score_one
from demur.workflows.trained import Trained, assemble

DEFAULT_SCORE = "logit2-knn-mahalanobis"
CANDIDATE_SCORES = (DEFAULT_SCORE, "logit-knn", "logit-knn-mahalanobis")
_READOUT_NAMES = {
    (): "the last features",
    LAST_FOUR: "four class tokens",
    WITH_PATCHES: "class and patch tokens",
}
LEAST_GAIN = 0.003  # of AUROC, before a costlier candidate displaces an earlier one
_MOST_TRIALS = 8
_MOST_TRIAL_IMAGES = 3000


@dataclass(frozen=True)
class Candidate:
    side: int
    readout: tuple[str, ...]
    score: str


class FrozenPath:
    def __init__(self, job: Job) -> None:
        self.scores = [job.options.score or DEFAULT_SCORE]
        self.chooses = job.options.recipe == "best"
        can_compare = make_detector(self.scores[0], _setup(job)).can_cross_fit
        if self.chooses and not (len(job.classes) > 2 and can_compare):
            say("Choosing needs three classes and a score of the last features; using the default.")
            self.chooses = False
        if self.chooses and job.options.score is None:
            self.scores = list(CANDIDATE_SCORES)
        _check_count(job)
        side = job.preprocess.height
        self.jobs = {side: job}
        if self.chooses and job.options.size is None and _has_time_for(job, side * 3 // 2):
            self.jobs[side * 3 // 2] = job.resized(side * 3 // 2)
        self.caches = {side: self._cache(sized) for side, sized in self.jobs.items()}
        has_tokens = self.caches[side].network.has_tokens
        self.readouts = [LAST_FOUR, (), WITH_PATCHES] if has_tokens else [()]

    @property
    def default(self) -> Candidate:
        return Candidate(min(self.jobs), self.readouts[0], self.scores[0])

    def fit(self, left_out: str | None = None, chosen: Candidate | None = None) -> Trained:
        """The class `left_out` takes no part in anything, the choice of `best` included."""
        jobs = {side: job.without(left_out) if left_out else job for side, job in self.jobs.items()}
        if chosen is not None or not self.chooses or len(jobs[self.default.side].classes) < 3:
            chosen = chosen or self.default
            return self._fit(jobs[chosen.side], chosen, {})
        chosen, trials = self.default, self._try_candidates(jobs)
        for candidate, result in trials.items():
            chosen = candidate if result >= trials[chosen] + LEAST_GAIN else chosen
        layers = _READOUT_NAMES[chosen.readout]
        say(
            f"Chose {chosen.score} on {layers} at {chosen.side} pixels: AUROC {trials[chosen]:.1%} "
            f"with classes left out, against {trials[self.default]:.1%} for the default."
        )
        tried = [{**vars(candidate), "auroc": result} for candidate, result in trials.items()]
        return self._fit(jobs[chosen.side], chosen, {"candidates": tried})

    def images_for(self, trained: Trained) -> Job:
        """The job whose images have the size that this model takes."""
        return self.jobs[trained.model.parts.preprocess.height]

    def _cache(self, job: Job) -> FeatureCache:
        assert job.choice.source is not None
        size = job.preprocess.height, job.preprocess.width
        network = Network.from_timm(job.choice.source, NetworkSpec("", 2, size, frozen=True))
        network.to(job.device, memory_format=torch.channels_last).eval().requires_grad_(False)  # type: ignore[call-overload]
        for name in self.scores:
            make_detector(name, _setup(job), [network])
        bf16 = job.options.precision == "bf16" and use_bf16("bf16", job.device)
        return FeatureCache(network, job.options.cache, bf16)

    def _extractor(self, job: Job, readout: tuple[str, ...]) -> Extractor:
        cache = self.caches[job.preprocess.height]
        return Extractor([cache.network.variant(readout, len(job.classes))], cache, cache.bf16)

    def _fit(self, job: Job, chosen: Candidate, details: dict[str, object]) -> Trained:
        extractor, setup = self._extractor(job, chosen.readout), _setup(job)
        network, rate, name = extractor.networks[0], job.options.false_alarm, chosen.score
        makers = {name: partial(make_detector, name, setup)}
        if not makers[name]().can_cross_fit:
            split = job.split()
            features = extractor.all(split.fit, Needs(), "Extracting features").features
            network.head = fit_head(features, extractor.labels(split.fit.labels), len(job.classes))
            calibrated = fit_on_split(extractor, {name: makers[name]()}, split, rate)[name]
            return assemble(job, extractor, split, (name, setup), calibrated, details)
        _check_count(job)
        folds = splits.folds(job.images, job.options.folds, job.options.seed)
        outputs = extractor.all(job.images, needs_of(makers), "Extracting features")
        labels = extractor.labels(job.images.labels)
        cross_fit = CrossFit(outputs, labels, folds, len(job.classes), makers)
        network.head = cross_fit.final.head
        scorer, scored = cross_fit.calibrate(name, rate)
        if job.validation is not None:
            scored = score_one(extractor, scorer.detector, job.validation)
            scorer = Scorer.calibrated(scorer.detector, scorer.temperature, scored, rate)
        split = Split(job.images, job.images, job.validation or job.images)
        return assemble(job, extractor, split, (name, setup), (scorer, scored), details, cross_fit)

    def _try_candidates(self, jobs: dict[int, Job]) -> dict[Candidate, float]:
        """Each candidate's mean AUROC for catching a class that it was fitted without."""
        results = {}
        for side, job in jobs.items():
            sample = job.images.subset(splits.spread_sample(job.images.labels, _MOST_TRIAL_IMAGES))
            folds = splits.folds(sample, job.options.folds, job.options.seed)
            makers = {name: partial(make_detector, name, _setup(job)) for name in self.scores}
            for readout in self.readouts:
                outputs = self._extractor(job, readout).all(sample, needs_of(makers), "Features")
                found = _left_out_auroc(outputs, sample.labels, folds, makers, job.options.seed)
                results.update({Candidate(side, readout, k): v for k, v in found.items()})
        return results


@torch.no_grad()
def _left_out_auroc(
    outputs: Outputs, labels: np.ndarray, folds: np.ndarray, makers: Makers, seed: int
) -> dict[str, float]:
    classes = labels.max() + 1
    found: dict[str, list[float]] = {name: [] for name in makers}
    device = outputs.select(Needs()).features.device
    left_out = np.random.default_rng(seed).permutation(classes)[:_MOST_TRIALS]
    with progress("Leaving classes out", len(left_out)) as advance:
        for trial, unknown in enumerate(left_out):
            is_held = (folds + trial) % (folds.max() + 1) < max(1, folds.max() // 2)
            masks = (labels != unknown) & ~is_held, (labels != unknown) & is_held, labels == unknown
            advance(1)
            if not all(mask.any() for mask in masks):
                continue
            fitted, known, new = (outputs.rows(torch.from_numpy(mask)) for mask in masks)
            _, targets = np.unique(labels[masks[0]], return_inverse=True)
            fit = Fit.on(fitted, torch.from_numpy(targets).to(device), targets.max() + 1, makers)
            for name, detector in fit.detectors.items():
                raw = [fit.raw(name, part)[0] for part in (known, new)]
                detector.set_scales(raw[0])
                found[name].append(auroc(*(detector.combine(r).cpu().numpy() for r in raw)))
    return {name: float(np.mean(values or 0.5)) for name, values in found.items()}


def _setup(job: Job) -> Setup:
    size = job.preprocess.height, job.preprocess.width
    return Setup.of(size, job.options.flips, count=job.options.views)


def _check_count(job: Job) -> None:
    held, where = (job.images, "") if job.validation is None else (job.validation, " in val/")
    distinct = len(np.unique(held.keys))
    where += " (copies count once)" if distinct < len(held) else ""
    check_enough(distinct, job.needed, job.options.false_alarm, where)


def _has_time_for(job: Job, side: int) -> bool:
    if job.options.minutes is None:
        return True
    sides = job.preprocess.height, side
    needed = sum(budget.seconds_per_image(job.choice, s, job.device) for s in sides) * len(
        job.images
    )
    deadline = job.started + job.options.minutes * 60
    return distributed.from_first(lambda: time.monotonic() + needed < deadline)
