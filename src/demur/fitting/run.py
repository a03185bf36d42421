"""Setting a training run up: the steps that `train` and `audit` share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from demur.base.devices import choose_device, explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.messages import quiet, say
from demur.base.options import TrainOptions
from demur.datasets.resolve import Data
from demur.fitting.frozen import FrozenStrategy
from demur.fitting.inputs import TrainingData, TrainingInputs, decode_inputs, open_data
from demur.fitting.one_class import OneClassStrategy
from demur.fitting.planning.plan import FROZEN, Plan, check_recipe, make_plan
from demur.fitting.speed import for_speed
from demur.fitting.strategy import FitResult, Strategy
from demur.fitting.trained.network import NetworkStrategy
from demur.networks.backbones.pretrained import names_in
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector
from demur.scores.spec import LEARNT
from demur.training import distributed
from demur.training.recipes import RECIPES

_FOR_FROZEN = f"The score '{LEARNT}' is for several classes on a frozen backbone."
_OUT_OF_MEMORY = "Lower --batch-size; if that is not enough, --size or --width."


def gather_options(given: Mapping[str, Any], config: PathLike | None) -> tuple[TrainOptions, Data]:
    """The options, and apart from them the outliers, which may be images in memory."""
    outliers = given.get("outliers")
    if outliers is not None and not isinstance(outliers, str | os.PathLike):
        return TrainOptions.gather({**given, "outliers": "(in memory)"}, config), outliers
    options = TrainOptions.gather(given, config)
    return options, options.outliers


@contextmanager
def prepared(
    data: Data, options: TrainOptions, outliers: Data = None
) -> Iterator[tuple[Strategy, TrainingInputs]]:
    check_recipe(options.recipe)
    if must_be_frozen := options.score == LEARNT:
        if options.recipe in RECIPES or options.one_class:
            raise DemurError(_FOR_FROZEN)
        recipe = FROZEN if options.recipe == "auto" else options.recipe
        options = replace(options, recipe=recipe, score=None)
    if options.score is not None:
        make_detector(options.score, TestViews.of((32, 32)))
    with quiet(options.quiet), _torch_set_for_training(options.device) as device:
        opened = open_data(data, options, outliers)
        plan, preprocess = make_plan(opened, options, device)
        if must_be_frozen and plan.recipe != FROZEN:
            raise DemurError(f"{_FOR_FROZEN} {plan.why}")
        if options.speed:
            plan, preprocess = for_speed(opened, plan, preprocess, options, device)
        inputs = decode_inputs(opened, preprocess, options, device)
        say(f"Recipe {plan.recipe} with {plan.backbone}, on {device}. {plan.why}".strip())
        yield strategy_for(plan, inputs), inputs


def strategy_for(plan: Plan, inputs: TrainingInputs) -> Strategy:
    if plan.recipe != FROZEN:
        return NetworkStrategy(plan)
    return OneClassStrategy(plan) if inputs.options.one_class else FrozenStrategy(plan, inputs)


class OnOneClass:
    """For what is left of two classes. It plans afresh, since patches want another size."""

    refits_quickly = False

    def fit(self, inputs: TrainingInputs) -> FitResult:
        recipe = "scratch" if inputs.options.recipe in RECIPES else inputs.options.recipe
        backbone = inputs.options.backbone and names_in(inputs.options.backbone)[0]
        unset: dict[str, Any] = dict.fromkeys(("score", "outliers", "speed", "losses"))
        options = replace(inputs.options, one_class=True, recipe=recipe, backbone=backbone, **unset)
        validation = None if inputs.validation is None else inputs.validation.dataset
        data = TrainingData(inputs.images.dataset, validation, None, None)
        try:
            plan, preprocess = make_plan(data, options, inputs.device)
            inputs = decode_inputs(data, preprocess, options, inputs.device)
            return strategy_for(plan, inputs).fit(inputs)
        except DemurError as error:
            raise DemurError(
                f"Two classes are audited by a one-class model of each, which failed: {error}"
            ) from error


@contextmanager
def _torch_set_for_training(device_name: str) -> Iterator[torch.device]:
    """The caller's random state and cuDNN setting are left as they were."""
    benchmark = torch.backends.cudnn.benchmark
    with (
        distributed.joined(choose_device(device_name)) as device,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.enable_grad(),
        explaining_out_of_memory(_OUT_OF_MEMORY),
    ):
        torch.backends.cudnn.benchmark = True
        try:
            yield device
        finally:
            torch.backends.cudnn.benchmark = benchmark
