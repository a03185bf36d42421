"""Training a network: from scratch, or from pretrained weights."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from demur.base.devices import use_bf16
from demur.base.messages import say
from demur.base.text import counted
from demur.calibration.conformal import WORST_SCORE
from demur.datasets.store import DecodedImages
from demur.features import runner
from demur.fitting import budget
from demur.fitting.cosine_label import feature_similarity
from demur.fitting.cross_fit import MOST_FITTED
from demur.fitting.detectors import fit_detectors
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import Describe, with_near_copies_grouped
from demur.fitting.plan import Plan
from demur.fitting.stages import plan_specs, plan_stages, plan_width, with_epochs
from demur.fitting.strategy import FitResult
from demur.networks.network import Network, NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.training.batches import BatchSource
from demur.training.checkpoints import NOT_IN_FIRST_RELEASE, Checkpoints
from demur.training.history import History
from demur.training.loop import Loop, diverged
from demur.training.recipes import RECIPES
from demur.training.stage import Stage
from demur.training.step import Step


class NetworkStrategy:
    refits_quickly = False

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def fit(self, inputs: TrainingInputs) -> FitResult:
        if not self.plan.resumes_first_release:
            inputs = with_near_copies_grouped(inputs, self._describer(inputs))
        return _Run(self.plan, inputs).train()

    def _describer(self, inputs: TrainingInputs) -> Describe | None:
        """A pretrained backbone, before it is fine-tuned."""
        if self.plan.source is None or not (self.plan.is_pretrained and inputs.options.near_copies):
            return None
        spec = NetworkSpec("", 2, inputs.preprocess.shape[:2])
        return Extractor([Network.from_timm(self.plan.source, spec).to(inputs.device)]).features


class _Run:
    def __init__(self, plan: Plan, inputs: TrainingInputs) -> None:
        options, device, size = inputs.options, inputs.device, inputs.preprocess.shape[:2]
        self.plan, self.inputs, self.options, self.device = plan, inputs, options, device
        self.split = inputs.held_out_split()
        self.stages = plan_stages(plan, options, size, len(self.split.fit), device)
        mean, std = _channel_statistics(self.split.fit)
        self.base = NetworkSpec(
            plan.backbone, len(inputs.classes), size, mean, std, head=options.head
        )
        first = self.stages[0].augmentation
        self.views = TestViews.of(
            size, first.flips, first.crop != "black", options.views, first.transforms
        )
        self.score = options.score or RECIPES[plan.recipe].score
        self.make_step = partial(
            Step,
            bf16=use_bf16(options.precision, device),
            compiled=options.compile,
            capture=options.capture,
            similarity=feature_similarity(options, device),
        )

    def train(self) -> FitResult:
        options = self.options
        path = None if options.checkpoint is None else Path(options.checkpoint)
        # A resumed run may change the options that leave the trained weights as they are.
        run = options.as_dict(without=("scoring", "machine", "output"))
        run |= {"images": self.split.fit.fingerprint(), "processes": distributed.world_size()}
        if self.plan.resumes_first_release:
            del run[NOT_IN_FIRST_RELEASE]
        checkpoints = Checkpoints(path, run, options.resume)
        schedule = checkpoints.plan = checkpoints.plan or self._schedule()
        stages = [
            replace(stage, batch_size=int(schedule["batch_size"]))
            for stage in with_epochs(self.stages, int(schedule["epochs"]))
        ]
        torch.manual_seed(options.seed)
        networks = self._networks(schedule["width"])
        make_detector(self.score, self.views, networks)  # refuses before training
        torch.manual_seed(options.seed + 1 + distributed.rank())
        say(
            f"Training on {len(self.split.fit):,} images for {counted(stages[0].epochs, 'epoch')} "
            f"at width {schedule['width']:g}, on {self.device}."
        )
        source = BatchSource(self.split.fit, self.inputs.outliers, self.device, options.seed)
        history = History(options.log, options.tensorboard)
        try:
            Loop(networks, stages, source, self.make_step, checkpoints, history).run()
        finally:
            history.close()
        extractor = Extractor(networks)
        fitted = fit_detectors(extractor, [self.score], self.views, self.split, options)[self.score]
        if not (fitted.held_out.scores < WORST_SCORE).all():
            raise diverged("its outputs are not finite")
        description = {
            **self.plan.as_record(),
            **schedule,
            "backbone": self.plan.backbone,
            "training_seconds": sum(epoch["seconds"] for epoch in history.epochs),
        }
        return FitResult(self.inputs, extractor, self.split, fitted, description)

    def _schedule(self) -> dict[str, float]:
        options, first = self.options, self.stages[0]
        width, epochs = plan_width(self.plan, options, self.device), first.epochs
        if options.minutes is not None:
            is_free = RECIPES[self.plan.recipe].adapts and self.plan.source is None
            widths = (
                list(budget.LEAST_EPOCHS_BY_WIDTH) if is_free and not options.width else [width]
            )
            detector, fit = make_detector(self.score, self.views), len(self.split.fit)
            held = len(self.split.tune) + len(self.split.calibrate)
            passes = held * len(runner.passes_for(detector.needs))
            passes += min(fit, MOST_FITTED) if detector.fits else 0
            deadline = self.inputs.started + options.minutes * 60
            width, epochs = budget.fit_schedule(self._trial_steps, widths, fit, passes, deadline)
        return {"width": width, "epochs": epochs, "batch_size": first.batch_size}

    def _trial_steps(self, width: float) -> list[Step]:
        def step(stage: Stage) -> Step:
            # Compiling each width would use up the time that is being planned.
            return self.make_step(self._networks(width)[stage.network], stage, compiled=False)

        return [step(stage) for stage in self.stages]

    def _networks(self, width: float) -> list[Network]:
        source = self.plan.source
        specs = plan_specs(self.stages, replace(self.base, width=width))
        made = [Network(s) if source is None else Network.from_timm(source, s) for s in specs]
        return [network.to(self.device) for network in made]


def _channel_statistics(store: DecodedImages) -> tuple[tuple[float, ...], tuple[float, ...]]:
    count = max(16, min(1000, 2**22 // store.pixels[0].size))
    sample = store.take(np.linspace(0, len(store) - 1, min(count, len(store))).astype(int))
    pixels = sample.reshape(-1, 3) / 255
    return tuple(pixels.mean(0).round(4).tolist()), tuple(
        pixels.std(0).clip(0.02).round(4).tolist()
    )
