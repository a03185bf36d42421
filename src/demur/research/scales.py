"""The sizes at which an experiment runs, and how long its training will take."""

from typing import Any

import torch

from demur.base.devices import choose_device, use_bf16
from demur.base.errors import UnavailableError, look_up
from demur.base.options import TrainOptions
from demur.datasets.survey import ImageStats
from demur.fitting.planning import budget
from demur.fitting.planning.plan import choose
from demur.fitting.trained.cosine_label import feature_similarity
from demur.fitting.trained.stages import plan_specs, plan_stages
from demur.images.depth import Levels
from demur.networks.network import BACKBONES, Network, NetworkSpec
from demur.research.catalogue import Experiment
from demur.research.runs import Run
from demur.training.recipes import RECIPES
from demur.training.step import Step

# The methods stay as they are. Muon is what lets so narrow a network learn in so few epochs.
SCALES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {"backbone": "shallow", "width": 0.125, "optimiser": "muon", "epochs": 6, "size": 32},
}


def options_at(scale: str, experiment: Experiment) -> dict[str, Any]:
    options = look_up("scale", scale, SCALES) | (experiment.small if scale == "small" else {})
    return {name: value for name, value in options.items() if name not in experiment.keeps}


def seconds_to_train(run: Run) -> float:
    """From a few timed steps. 0 if it is trained already, or is no built-in network's."""
    options = TrainOptions.gather(run.options | {"outliers": run.outliers and "(in memory)"})
    if (
        run.is_trained
        or options.recipe not in RECIPES
        or options.backbone not in (None, *BACKBONES)
    ):
        return 0
    side, count, device = options.size or 32, len(run.known), choose_device(options.device)
    plan = choose(options, ImageStats(side, side, Levels()), count)
    stages = plan_stages(plan, options, (side, side), count, device)
    base = NetworkSpec(
        plan.backbone, len(run.known.classes), (side, side), width=options.width or 1
    )
    specs, seconds = plan_specs(stages, base), 0.0
    with torch.random.fork_rng(devices=[]):
        try:
            similarity = feature_similarity(options, device)
        except UnavailableError:  # its cells will stay empty
            return 0
        for stage in stages:
            network = Network(specs[stage.network]).to(device)
            step = Step(network, stage, use_bf16("auto", device), similarity=similarity)
            seconds += stage.epochs * count * budget.step_seconds_per_image(step, count)
    return seconds
