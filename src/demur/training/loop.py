"""The one training loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from demur.base.errors import DivergedError
from demur.base.messages import say
from demur.base.progress import progress
from demur.networks.network import Network
from demur.training import distributed
from demur.training.batches import BatchSource
from demur.training.capture import fastest_form
from demur.training.checkpoints import Checkpoints
from demur.training.deadline import Deadline
from demur.training.history import History
from demur.training.optimisers import rate_factor
from demur.training.stage import Stage
from demur.training.step import Step

SHORTEN = "To set the time yourself, stop it and give --minutes N."
_STEPS_BETWEEN_CHECKS = 25  # a check waits for the device
_DIVERGED_LOSS = 1000.0


@dataclass
class Loop:
    networks: Sequence[Network]
    stages: Sequence[Stage]
    source: BatchSource
    make_step: Callable[[Network, Stage], Step]
    checkpoints: Checkpoints
    history: History
    deadlines: Sequence[float]  # of each stage

    def run(self) -> None:
        saved, first_stage = self.checkpoints.saved, 0
        if saved is not None:
            nn.ModuleList(self.networks).load_state_dict(saved.tensors["networks"])
            self.history.epochs, first_stage = saved.history, saved.stage
            self.history.write()
            say(f"Resuming stage {first_stage + 1} at step {saved.step}.")
        for index in range(first_stage, len(self.stages)):
            self._run_stage(index, resumes=saved is not None and index == first_stage)
        for network in self.networks:
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise diverged("its weights are no longer finite")
            network.eval().requires_grad_(False).zero_grad()

    def _run_stage(self, index: int, resumes: bool) -> None:
        stage, saved = self.stages[index], self.checkpoints.saved
        step = self.make_step(self.networks[stage.network], stage)
        sums, done = torch.zeros(len(stage.losses), device=step.device), 0
        if resumes and saved is not None:
            sums, done = saved.restore(step.optimisers), saved.step
        run_step = fastest_form(step)
        per_epoch = self.source.steps_per_epoch(stage.batch_size)
        total = planned = stage.epochs * per_epoch
        deadline = Deadline(self.deadlines[index], per_epoch, planned)
        title = "Training" if len(self.stages) == 1 else f"Training stage {index + 1}"
        with progress(title, total, done, SHORTEN) as advance:
            while done < total:
                epoch, first_step = divmod(done, per_epoch)
                start = time.monotonic()
                for batch in self.source.epoch(epoch, stage.batch_size, first_step):
                    factor = rate_factor(stage.optimiser.schedule, done, total)
                    step.optimisers.scale_rates(factor)
                    sums += run_step(batch)
                    done += 1
                    advance(1)
                    if done < total and done % per_epoch and done % _STEPS_BETWEEN_CHECKS:
                        continue
                    losses = _checked_means(sums, done - epoch * per_epoch, epoch)
                    total = distributed.from_first(partial(deadline.steps_in_all, done))
                    if done == total:
                        done = planned  # so that a resumed run leaves a shortened stage alone
                    if ends_epoch := done % per_epoch == 0:
                        self._record(index, epoch, losses, factor, time.monotonic() - start)
                        sums.zero_()
                    if self.checkpoints.is_due(ends_epoch):
                        position = {"stage": index, "step": done, "history": self.history.epochs}
                        everything = nn.ModuleList(self.networks)
                        self.checkpoints.save(everything, step.optimisers, sums, **position)
                    if ends_epoch:
                        break

    def _record(
        self, index: int, epoch: int, losses: list[float], factor: float, seconds: float
    ) -> None:
        stage = self.stages[index]
        self.history.add(
            {
                "stage": index + 1,
                "epoch": epoch + 1,
                "loss": sum(losses),
                **dict(zip(stage.losses, losses, strict=True)),
                "learning_rate": stage.optimiser.learning_rate * factor,
                "seconds": seconds,
            }
        )


def _checked_means(sums: Tensor, steps: int, epoch: int) -> list[float]:
    losses = distributed.mean(sums / steps).tolist()
    if not math.isfinite(sum(losses)) or sum(losses) > _DIVERGED_LOSS:
        raise diverged(f"the loss reached {sum(losses):.3g} in epoch {epoch + 1}")
    return losses


def diverged(sign: str) -> DivergedError:
    return DivergedError(
        f"Training diverged: {sign}. No model was saved. Try a tenth of the --learning-rate, "
        "a larger --batch-size, or --precision float32."
    )
