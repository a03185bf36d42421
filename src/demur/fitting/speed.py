"""`--speed`: timing this machine, and trying on the user's images what is fast enough."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demur.base.devices import exact_float32
from demur.base.errors import DemurError
from demur.base.messages import quiet, say
from demur.base.options import TrainOptions
from demur.calibration.splits import sample_of, spread_sample
from demur.datasets.streaming import decoded_batches
from demur.datasets.survey import survey
from demur.features import runner
from demur.features.outputs import Needs
from demur.fitting.features import FeatureMemory
from demur.fitting.frozen import FrozenStrategy, planned_caches
from demur.fitting.inputs import TrainingData, decode_inputs
from demur.fitting.one_class import most_images, patch_network
from demur.fitting.patch_bank import PatchCache, detector_to_time
from demur.fitting.planning import backbones, budget
from demur.fitting.planning.plan import Plan
from demur.fitting.score_learning import LEAST_GAIN, LearntScore
from demur.images.decode import Preprocess

_SPARE = 1.1  # for the learnt score and the rows, which are not timed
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
        return f"{self.plan.backbone} at {self.preprocess.width} x {self.preprocess.height} pixels"

    @property
    def side(self) -> int:
        """Of a square of the same area."""
        return math.isqrt(self.preprocess.height * self.preprocess.width)

    def _work(self) -> tuple[Callable[[Tensor], object], int]:
        """What a batch of images goes through, and how many it holds."""
        options, count = replace(self.bench.options, cache=False), len(self.bench.data.images)
        caches = planned_caches(self.plan, options, self.side, count, self.bench.device).values()
        networks, bf16 = [one.network for one in caches], any(one.bf16 for one in caches)
        needs = Needs.union([Needs(network=index) for index in range(len(networks))])
        work = partial(runner.run, networks, needs=needs, bf16=bf16)
        return work, runner.batch_size_for(networks, needs)

    @cached_property
    def rate(self) -> float:
        """Images a second, from the user's own files."""
        files, device = sample_of(self.bench.data.images, _TIMED_IMAGES), self.bench.device

        def read() -> list[np.ndarray]:
            return [one.pixels for one in decoded_batches([files], self.preprocess, 2)]

        with torch.no_grad(), exact_float32(device):
            work, batch_size = self._work()
            pixels = torch.zeros(batch_size, *self.preprocess.shape).byte()
            passing = budget.seconds_per_call(lambda: work(pixels), device)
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
        """By falling size, in its own proportions and in whole patches."""
        step = math.lcm(*(source.patch_side for source in self.plan.sources.values()))
        assert self.plan.source is not None
        least, size = _SMALLEST_SHARE * self.plan.source.side, np.array(self.preprocess.shape[:2])
        longest = int(size.max())
        while self.bench.options.size is None and longest >= 2 * step:
            longest = step * min(round(longest * _STEP / step), longest // step - 1)
            height, width = (
                step * max(1, round(one / step)) for one in size * longest / size.max()
            )
            if height * width >= least**2:
                yield replace(self, preprocess=replace(self.preprocess, height=height, width=width))

    def figures(self) -> dict[str, Any]:
        tried = {"backbones": list(self.plan.sources), "side": self.side}
        caught = self.learnt.caught(self.bench.options.false_alarm)
        return tried | {"accuracy": self.learnt.accuracy, "caught": caught}


class CandidateForOneClass(Candidate):
    """Good images cannot show what it catches, but a fault shows better in more pixels."""

    def _work(self) -> tuple[Callable[[Tensor], object], int]:
        options, size = self.bench.options, self.preprocess.shape[:2]
        network = patch_network(self.plan, size, options.precision, self.bench.device)
        count = min(len(self.bench.data.images), most_images(options.false_alarm, size))
        detector = detector_to_time(FeatureMemory(PatchCache(network, on_disk=False)), count)

        def work(pixels: Tensor) -> Tensor:
            return detector.score(runner.run([network], pixels, detector.needs))

        return work, runner.batch_size_for([network], detector.needs)

    @property
    def merit(self) -> float:
        return self.side

    def figures(self) -> dict[str, Any]:
        size = {"height": self.preprocess.height, "width": self.preprocess.width}
        return {"backbones": list(self.plan.sources), **size}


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
    unhurried = (CandidateForOneClass if options.one_class else Candidate)(usual, preprocess, bench)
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
    """Or else the smallest."""
    sizes = [largest, *largest.smaller()]
    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda one: one.rate >= speed)]


def _enlarged_as_far_as_pays(best: Candidate) -> Candidate:
    with quiet(warnings_too=True):
        chosen, images = best, survey(best.bench.sample.images, region=best.preprocess.region)
    for one in best.smaller():
        if chosen.side <= images.side or one.merit < best.merit - LEAST_GAIN:
            break
        chosen = one
    return chosen
