"""The path that trains a network: from scratch, or from pretrained weights."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from demur.augment.puzzle_shuffle import Similarity
from demur.base.devices import use_bf16
from demur.base.progress import say
from demur.data.splits import Split
from demur.data.store import Store
from demur.networks import pretrained
from demur.networks.network import Network, NetworkSpec
from demur.scores import runner
from demur.scores.detector import Setup
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.training.batches import BatchSource
from demur.training.checkpoints import Checkpoints
from demur.training.history import History
from demur.training.loop import Loop, diverged
from demur.training.recipes import RECIPES
from demur.training.stage import Stage
from demur.training.step import Step
from demur.workflows import budget, planning
from demur.workflows.extracting import Extractor
from demur.workflows.job import Job
from demur.workflows.scoring import MOST_FITTED, fit_on_split
from demur.workflows.trained import Trained, assemble

# Options that leave the trained weights as they are, so a resumed run may change them.
_FREE_ON_RESUME = frozenset(
    {"checkpoint", "resume", "log", "tensorboard", "quiet", "cache", "data_root"}
    | {"score", "views", "false_alarm", "device", "precision", "compile"}
)


class NetworkPath:
    def __init__(self, job: Job) -> None:
        self.job = job

    def fit(self, left_out: str | None = None) -> Trained:
        return _Run(self.job.without(left_out) if left_out else self.job).train()

    def images_for(self, trained: Trained) -> Job:
        return self.job


class _Run:
    def __init__(self, job: Job) -> None:
        self.job, self.options = job, job.options
        self.split: Split = job.split()
        self.size = job.preprocess.height, job.preprocess.width
        count = len(self.split.fit)
        self.stages = planning.plan_stages(job.choice, job.options, self.size, count, job.device)
        mean, std = _channel_statistics(self.split.fit)
        self.base = NetworkSpec(
            job.choice.backbone, len(job.classes), self.size, mean, std, head=job.options.head
        )
        first = self.stages[0].augmentation
        self.setup = Setup.of(
            self.size, first.flips, first.crop != "black", job.options.views, first.transforms
        )
        self.score = job.options.score or RECIPES[job.choice.recipe].score
        self.make_step = partial(
            Step,
            bf16=use_bf16(job.options.precision, job.device),
            compiled=job.options.compile,
            similarity=_feature_similarity(job) if job.options.puzzle_label == "cosine" else None,
        )

    def train(self) -> Trained:
        job, options = self.job, self.options
        path = None if options.checkpoint is None else Path(options.checkpoint)
        run = {k: v for k, v in options.as_dict().items() if k not in _FREE_ON_RESUME}
        run |= {"images": self.split.fit.fingerprint(), "processes": distributed.world_size()}
        checkpoints = Checkpoints(path, run, options.resume)
        plan = checkpoints.plan = checkpoints.plan or self._plan()
        stages = [
            replace(stage, batch_size=int(plan["batch_size"]))
            for stage in planning.with_epochs(self.stages, int(plan["epochs"]))
        ]
        torch.manual_seed(options.seed)
        networks = self._networks(plan["width"])
        detector = make_detector(self.score, self.setup, networks)  # refuses before training
        torch.manual_seed(options.seed + 1 + distributed.rank())
        say(
            f"Training on {len(self.split.fit):,} images for {stages[0].epochs} epochs at width "
            f"{plan['width']:g}, on {job.device}."
        )
        source = BatchSource(self.split.fit, job.outliers, job.device, options.seed)
        history = History(options.log, options.tensorboard)
        try:
            Loop(networks, stages, source, self.make_step, checkpoints, history).run()
        finally:
            history.close()
        extractor = Extractor(networks)
        calibrated = fit_on_split(extractor, {"": detector}, self.split, options.false_alarm)[""]
        if not calibrated[1].is_finite:
            raise diverged("its outputs are not finite")
        details = {
            **plan,
            "backbone": job.choice.backbone,
            "training_seconds": sum(epoch["seconds"] for epoch in history.epochs),
        }
        return assemble(job, extractor, self.split, (self.score, self.setup), calibrated, details)

    def _plan(self) -> dict[str, float]:
        job, options, first = self.job, self.options, self.stages[0]
        width, epochs = planning.plan_width(job.choice, options, job.device), first.epochs
        if options.minutes is not None:
            is_free = RECIPES[job.choice.recipe].adapts and job.choice.source is None
            widths = (
                list(budget.LEAST_EPOCHS_BY_WIDTH) if is_free and not options.width else [width]
            )
            detector, fit = make_detector(self.score, self.setup), len(self.split.fit)
            held = len(self.split.tune) + len(self.split.calibrate)
            passes = held * len(runner.passes_for(detector.needs))
            passes += min(fit, MOST_FITTED) if detector.fits else 0
            deadline = job.started + options.minutes * 60
            width, epochs = budget.fit_schedule(self._trial_steps, widths, fit, passes, deadline)
        return {"width": width, "epochs": epochs, "batch_size": first.batch_size}

    def _trial_steps(self, width: float) -> list[Step]:
        def step(stage: Stage) -> Step:
            return self.make_step(self._networks(width)[stage.network], stage)

        return [step(stage) for stage in self.stages]

    def _networks(self, width: float) -> list[Network]:
        source = self.job.choice.source
        specs = planning.plan_specs(self.stages, replace(self.base, width=width))
        made = [Network(s) if source is None else Network.from_timm(source, s) for s in specs]
        return [network.to(self.job.device) for network in made]


def _channel_statistics(store: Store) -> tuple[tuple[float, ...], tuple[float, ...]]:
    count = max(16, min(1000, 2**22 // store.pixels[0].size))
    sample = store.take(np.linspace(0, len(store) - 1, min(count, len(store))).astype(int))
    pixels = sample.reshape(-1, 3) / 255
    return tuple(pixels.mean(0).round(4).tolist()), tuple(
        pixels.std(0).clip(0.02).round(4).tolist()
    )


def _feature_similarity(job: Job) -> Similarity:
    """PuzzleShuffle's `cosine` label: how alike a pretrained network finds the two images."""
    source = pretrained.find(job.options.similarity_backbone, pretrained=True)
    size = source.side, source.side
    network = Network.from_timm(source, NetworkSpec("", 2, size)).to(job.device).eval()

    def similarity(original: Tensor, shuffled: Tensor) -> Tensor:
        both = interpolate(torch.cat([original, shuffled]), size, mode="bilinear")
        return cosine_similarity(*network(both).features.chunk(2))

    return similarity
