"""`--minutes`: fitting the network and the schedule to this machine, by timing it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from demur.base.messages import say, warn
from demur.base.options import TrainOptions
from demur.base.text import duration
from demur.fitting.detectors import corrupted_count
from demur.networks.backbones.pretrained import TimmSource
from demur.networks.network import Network, NetworkSpec
from demur.training import distributed
from demur.training.capture import fastest_form
from demur.training.stage import Stage
from demur.training.step import Step
from demur.training.views import TrainingBatch

# A wider network pays only when there is time for this many epochs of it.
LEAST_EPOCHS_BY_WIDTH = {0.125: 0, 0.25: 2, 0.5: 10, 1.0: 25, 1.5: 150}
_MARGIN = 0.92
_CPU_PROBE_PIXELS = 64 * 32 * 32


def seconds_per_call(work: Callable[[], object], device: torch.device) -> float:
    """The median of three timings after a warm-up, so that one hiccup cannot change a choice."""
    calls = 5 if device.type == "cuda" else 1

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    timed()
    return max(distributed.gathered(statistics.median(timed() for _ in range(3))))


def seconds_per_image(source: TimmSource, side: int, device: torch.device) -> float:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        source = replace(source, folder=None)
        network = Network.from_timm(source, NetworkSpec("", 2, (side, side))).to(device).eval()
        images = torch.rand(64 if device.type == "cuda" else 4, 3, side, side, device=device)
        seconds = seconds_per_call(lambda: network(images), device)
    return seconds / len(images) / distributed.world_size()


def frozen_passes(count: int, options: TrainOptions) -> int:
    return count + (corrupted_count(count) if options.wear else 0)


def frozen_side(source: TimmSource, count: int, seconds: float, device: torch.device) -> int:
    """The largest of the backbone's usual side, three quarters and half of it that fits."""
    for side in (source.side, source.side * 3 // 4, source.side // 2):
        needed = seconds_per_image(source, side, device) * count
        if needed <= seconds * _MARGIN:
            say(f"At {side} pixels the features take about {duration(needed)}.")
            return side
    warn(
        f"Even at {side} pixels the features take about {duration(needed)}. "
        "A smaller backbone, such as --backbone resnet18.a1_in1k, is several times faster."
    )
    return side


def fit_schedule(
    make_steps: Callable[[float], list[Step]],
    widths: Sequence[float],
    images: int,
    scoring_passes: int,
    deadline: float,
) -> tuple[float, int, list[float]]:
    """The widest network that still gets enough epochs before the deadline, those epochs, and
    each stage's own deadline."""
    chosen, cost = widths[0], (list[float](), 0.0)

    def epochs_at(stages: list[float], scoring: float) -> float:
        left = distributed.from_first(lambda: deadline - time.monotonic())
        return (left * _MARGIN - scoring) / sum(stages)

    for width in widths:
        wanted = LEAST_EPOCHS_BY_WIDTH.get(width, 0) if width != widths[0] else -float("inf")
        if width != widths[0] and epochs_at(*cost) < wanted * 1.5:
            break  # a wider network is never nearly as fast, so it is not worth timing
        steps = make_steps(width)
        per_image = [step_seconds_per_image(step, images) for step in steps]
        shares = [step.stage.epochs / steps[0].stage.epochs for step in steps]
        stages = [images * a * b for a, b in zip(per_image, shares, strict=True)]
        # A forward pass is about a third of a training step's work on one view.
        scoring = scoring_passes * per_image[0] / len(steps[0].keys) / 3
        if epochs_at(stages, scoring) < wanted:
            break
        chosen, cost = width, (stages, scoring)
    epochs, (stages, scoring) = epochs_at(*cost), cost
    if epochs < 1:
        needed = duration(sum(stages) + scoring)
        warn(f"One epoch takes about {needed} here, more than --minutes allows.")
    ends = [time.monotonic() + epochs * seconds for seconds in accumulate(stages)]
    return chosen, max(1, int(epochs)), ends


def step_seconds_per_image(step: Step, images: int) -> float:
    stage: Stage = step.stage
    height, width = step.size
    count = max(2, min(stage.batch_size, images) // distributed.world_size())
    if step.device.type == "cpu":
        count = min(count, max(4, _CPU_PROBE_PIXELS // (height * width)))
    pixels = torch.randint(256, (count, height, width, 3), dtype=torch.uint8, device=step.device)
    batch = TrainingBatch(pixels, torch.zeros(count, dtype=torch.long, device=step.device), pixels)
    run = fastest_form(step)
    return seconds_per_call(lambda: run(batch), step.device) / count / distributed.world_size()
