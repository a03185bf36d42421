"""`--speed`: timing this machine, and trying on the user's images what is fast enough."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from demur.base.devices import exact_float32
from demur.base.errors import DemurError
from demur.base.messages import quiet, say
from demur.base.options import TrainOptions
from demur.calibration.splits import sample_of, spread_sample
from demur.datasets.streaming import decoded_batches
from demur.datasets.survey import survey
from demur.features import runner
from demur.features.outputs import Needs
from demur.fitting.frozen import FrozenStrategy, planned_caches
from demur.fitting.inputs import TrainingData, decode_inputs
from demur.fitting.planning import backbones, budget
from demur.fitting.planning.plan import Plan
from demur.fitting.score_learning import LEAST_GAIN, LearntScore
from demur.images.decode import Preprocess

_SPARE = 1.1  # for the score and the rows, which are not timed
_STEP = 0.85  # each side is about this share of the one before
_SMALLEST_SHARE = 0.25  # of a backbone's usual side
# These bound the time.
_TIMED_IMAGES, _MOST_CLASSES, _MOST_IMAGES = 16, 20, 400


@dataclass(frozen=True, eq=False)
class _Bench:
    """What every candidate is timed and tried on."""

    data: TrainingData
    options: TrainOptions
    device: torch.device

    @cached_property
    def sample(self) -> TrainingData:
        images = self.data.images
        labels = images.required_labels()
        classes = np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CLASSES]
        rows = np.flatnonzero(np.isin(labels, classes))
        rows = rows[spread_sample(labels[rows], _MOST_IMAGES)]
        return TrainingData(images.subset(rows), None, None, None)


@dataclass(frozen=True, eq=False)
class Candidate:
    plan: Plan
    preprocess: Preprocess
    bench: _Bench

    def __str__(self) -> str:
        return f"{self.plan.backbone} at {self.side} pixels"

    @property
    def side(self) -> int:
        return self.preprocess.height

    @cached_property
    def rate(self) -> float:
        """Images a second, from the user's own files to the features."""
        data, options, device = self.bench.data, self.bench.options, self.bench.device
        caches = planned_caches(
            self.plan, replace(options, cache=False), self.side, len(data.images), device
        )
        networks = [one.network for one in caches.values()]
        bf16 = any(one.bf16 for one in caches.values())
        files = sample_of(data.images, _TIMED_IMAGES)

        def read() -> list[np.ndarray]:
            return [one.pixels for one in decoded_batches([files], self.preprocess, 2)]

        needs = Needs.union([Needs(network=index) for index in range(len(networks))])
        pixels = torch.zeros(runner.batch_size_for(networks, needs), *self.preprocess.shape).byte()
        with torch.no_grad(), exact_float32(device):
            passing = budget.seconds_per_call(
                lambda: runner.run(networks, pixels, needs, bf16), device
            )
        reading = budget.seconds_per_call(read, torch.device("cpu"))
        return 1 / (_SPARE * (reading / len(files) + passing / len(pixels)))

    @cached_property
    def learnt(self) -> LearntScore:
        options = replace(self.bench.options, max_error=None, coverage=None, heat_maps=False)
        say(f"Trying {self}.")
        with quiet(warnings_too=True):  # the run proper gives the warnings
            inputs = decode_inputs(self.bench.sample, self.preprocess, options, self.bench.device)
        return FrozenStrategy(self.plan, inputs).trial(inputs)

    @property
    def merit(self) -> float:
        """Of two classes, neither can be left out."""
        return self.learnt.accuracy if self.learnt.auroc is None else self.learnt.auroc

    def smaller(self) -> Iterator["Candidate"]:
        """By falling side, each a whole number of patches."""
        step = math.lcm(*(source.patch_side for source in self.plan.sources.values()))
        assert self.plan.source is not None
        least = _SMALLEST_SHARE * self.plan.source.side if self.bench.options.size is None else None
        side = self.side
        while least and (side := step * min(round(side * _STEP / step), side // step - 1)) >= least:
            yield replace(self, preprocess=replace(self.preprocess, height=side, width=side))

    def figures(self) -> dict[str, Any]:
        tried = {"backbones": list(self.plan.sources), "side": self.side}
        return tried | {"accuracy": self.learnt.accuracy, "caught": self.learnt.caught}


def for_speed(
    data: TrainingData,
    usual: Plan,
    preprocess: Preprocess,
    options: TrainOptions,
    device: torch.device,
) -> tuple[Plan, Preprocess]:
    """`usual` and `preprocess` are what `train` would take at any speed."""
    assert options.speed is not None
    bench = _Bench(data, options, device)
    say(f"Timing this machine, for {options.speed:g} images a second.")
    unhurried = Candidate(usual, preprocess, bench)
    others = []
    for sources in backbones.lighter_than(usual.sources, options):
        plan = replace(usual, backbone=" and ".join(sources), sources=sources)
        assert plan.source is not None
        side = options.size or plan.source.side
        others.append(Candidate(plan, replace(preprocess, height=side, width=side), bench))
    reached = [_largest_that_reaches(options.speed, one) for one in (unhurried, *others)]
    if not (fast_enough := [one for one in reached if one.rate >= options.speed]):
        fastest = max(reached, key=lambda one: one.rate)
        raise DemurError(
            f"--speed {options.speed:g} is out of reach on this machine. The fastest choice, "
            f"{fastest}, answers about {fastest.rate:.0f} of these images a second. Smaller "
            "files, more cores or a GPU would raise that."
        )
    best = max(fast_enough, key=lambda one: one.merit)
    chosen = _enlarged_as_far_as_pays(best)
    measured: dict[str, object] = {
        "speed": {"images_a_second": chosen.rate, **chosen.figures()},
        "at_any_speed": unhurried.figures(),
    }
    return replace(chosen.plan, measured=measured), chosen.preprocess


def _largest_that_reaches(speed: float, largest: Candidate) -> Candidate:
    """Or else the smallest. Time falls no faster than the area, which rules some sides out."""
    timed, smaller = largest, list(largest.smaller())
    for one in smaller:
        if timed.rate >= speed:
            break
        if timed.rate * (timed.side / one.side) ** 2 >= speed or one is smaller[-1]:
            timed = one
    return timed


def _enlarged_as_far_as_pays(best: Candidate) -> Candidate:
    with quiet(warnings_too=True):
        chosen, images = best, survey(best.bench.sample.images, region=best.preprocess.region)
    for one in best.smaller():
        if chosen.side <= images.side or one.merit < best.merit - LEAST_GAIN:
            break
        chosen = one
    return chosen
