"""Training a network: from scratch, or from pretrained weights."""

import math
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from demur.base.devices import use_bf16
from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import counted
from demur.calibration.conformal import WORST_SCORE
from demur.calibration.splits import HeldOutSplit
from demur.datasets.store import DecodedImages
from demur.features import runner
from demur.fitting.cross_fit import MOST_FITTED
from demur.fitting.detectors import fit_detectors
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import Describe, with_near_copies_grouped
from demur.fitting.planning import budget
from demur.fitting.planning.plan import Plan
from demur.fitting.strategy import FitResult
from demur.fitting.trained.cosine_label import feature_similarity
from demur.fitting.trained.geometry import Geometry, choose_geometry
from demur.fitting.trained.resuming import (
    check_same_run,
    checkpoint_to_resume,
    spare_earlier_checkpoint,
)
from demur.fitting.trained.stages import (
    learns_rotations,
    learns_transforms,
    plan_specs,
    plan_stages,
    plan_width,
    with_epochs,
    with_geometry,
)
from demur.formats import checkpoint
from demur.formats.checkpoint import Checkpoint, Selection, TrainingPlan
from demur.networks.network import Network, NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.training.batches import BatchSource
from demur.training.checkpoints import Checkpoints, TrainingState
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
        options, resumed = inputs.options, checkpoint_to_resume(inputs.options)
        if options.resume and resumed is None:
            say("There is no checkpoint to resume; starting from the beginning.")
        selection = Selection(inputs.preprocess.version, options.near_copies, True, options.seed)
        selection = selection if resumed is None else resumed.selection
        to_split = replace(options, near_copies=selection.near_copies, seed=selection.split_seed)
        inputs = replace(inputs, options=to_split)
        inputs = with_near_copies_grouped(
            inputs, self._describer(inputs), selection.copies_count_once
        )
        split = inputs.held_out_split()
        return _Run(self.plan, replace(inputs, options=options), split, selection, resumed).train()

    def _describer(self, inputs: TrainingInputs) -> Describe | None:
        """A pretrained backbone, before it is fine-tuned."""
        if self.plan.source is None or not (self.plan.is_pretrained and inputs.options.near_copies):
            return None
        spec = NetworkSpec("", 2, inputs.preprocess.shape[:2])
        return Extractor([Network.from_timm(self.plan.source, spec).to(inputs.device)]).looks


class _Run:
    def __init__(
        self,
        plan: Plan,
        inputs: TrainingInputs,
        split: HeldOutSplit,
        selection: Selection,
        resumed: Checkpoint | None,
    ) -> None:
        options, device, size = inputs.options, inputs.device, inputs.preprocess.shape[:2]
        self.plan, self.inputs, self.options, self.device = plan, inputs, options, device
        self.split, self.selection, self.resumed = split, selection, resumed
        # A resumed run may change the options that leave the trained weights as they are.
        self.run = options.as_dict(without=("scoring", "machine", "output"))
        self.run |= {"images": split.fit.fingerprint(), "processes": distributed.world_size()}
        self.run["outlier images"] = inputs.outliers and inputs.outliers.fingerprint()
        self.run["stages of its recipe"] = [
            [stage.losses, list(astuple(stage.optimiser))] for stage in RECIPES[plan.recipe].stages
        ]
        is_best = (options.recipe, plan.recipe) == ("best", "scratch-pair")
        if resumed is None:
            self.losses = self.run["losses"]
            needs_rotations = not is_best and learns_rotations(self._recipes_stages())
            self.geometry = choose_geometry(split.fit, plan.recipe, options, needs_rotations)
        else:
            check_same_run(resumed, self.run, options.checkpoint)
            self.losses = resumed.plan.losses
            self.geometry = Geometry(resumed.plan.flips, resumed.plan.turns, resumed.plan.warps)
        if is_best and not self.geometry.turns:
            self.plan = replace(plan, recipe="scratch")  # the pair's second network rotates
        self.stages = with_geometry(self._recipes_stages(), self.geometry)
        self.deadlines = [math.inf] * len(self.stages)
        mean, std = _channel_statistics(split.fit)
        self.base = NetworkSpec(
            plan.backbone, len(inputs.classes), size, mean, std, head=options.head
        )
        if options.transforms and not learns_transforms(self.stages):
            warn("No loss term of this run reads --transforms, so it will have no effect.")
        first = self.stages[0].augmentation
        self.views = TestViews.of(
            size, first.flips, first.crop != "black", options.views, first.transforms
        )
        self.score = options.score or RECIPES[self.plan.recipe].score
        self.make_step = partial(
            Step,
            bf16=use_bf16(options.precision, device),
            compiled=options.compile,
            capture=options.capture,
            similarity=feature_similarity(options, device),
        )

    def train(self) -> FitResult:
        options = self.options
        chosen = self._choose_schedule() if self.resumed is None else self.resumed.plan
        stages = [
            replace(stage, batch_size=chosen.batch_size)
            for stage in with_epochs(self.stages, chosen.epochs)
        ]

        def write(state: TrainingState) -> None:
            whole = Checkpoint(self.run, self.selection, chosen, state)
            checkpoint.write(Path(str(options.checkpoint)), whole)

        spare_earlier_checkpoint(options)
        saved = None if self.resumed is None else self.resumed.state
        checkpoints = Checkpoints(write if options.checkpoint else None, saved)
        torch.manual_seed(options.seed)
        networks = self._networks(chosen.width)
        make_detector(self.score, self.views, networks)  # refuses before training
        torch.manual_seed(options.seed + 1 + distributed.rank())
        say(
            f"Training on {len(self.split.fit):,} images for {counted(stages[0].epochs, 'epoch')} "
            f"at width {chosen.width:g}, on {self.device}."
        )
        source = BatchSource(self.split.fit, self.inputs.outliers, self.device, options.seed)
        history = History(options.log, options.tensorboard)
        try:
            Loop(
                networks, stages, source, self.make_step, checkpoints, history, self.deadlines
            ).run()
        finally:
            history.close()
        extractor = Extractor(networks)
        fitted = fit_detectors(extractor, [self.score], self.views, self.split, options)[self.score]
        if not (fitted.held_out.scores < WORST_SCORE).all():
            raise diverged(f"its outputs, or its score '{self.score}', are not finite")
        if options.one_class and len(fitted.held_out.scores.unique()) == 1:
            raise DemurError(
                f"With one class, the score '{self.score}' is the same for every image. Leave "
                "--score out."
            )
        description = {
            **self.plan.as_record(),
            "width": chosen.width,
            "epochs": sum(epoch["stage"] == 1 for epoch in history.epochs),
            "batch_size": chosen.batch_size,
            **self.geometry._asdict(),
            "backbone": self.plan.backbone,
            "training_seconds": sum(epoch["seconds"] for epoch in history.epochs),
        }
        return FitResult(self.inputs, extractor, self.split, fitted, description)

    def _recipes_stages(self) -> list[Stage]:
        options, size = replace(self.options, losses=self.losses), self.inputs.preprocess.shape[:2]
        return plan_stages(self.plan, options, size, len(self.split.fit), self.device)

    def _choose_schedule(self) -> TrainingPlan:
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
            width, epochs, self.deadlines = budget.fit_schedule(
                self._trial_steps, widths, fit, passes, deadline
            )
        return TrainingPlan(width, epochs, first.batch_size, self.losses, *self.geometry)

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
