"""A classifier that was trained elsewhere: only its score is fitted."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from demur.base.errors import DemurError, first_line
from demur.base.messages import warn
from demur.fitting.detectors import fit_detectors
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.strategy import FitResult
from demur.networks import wrapped
from demur.networks.network import NetworkSpec
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector

_RECORD = {"recipe": "wrapped", "why": "The network was trained elsewhere.", "pretrained": False}


class WrappedStrategy:
    refits_quickly = False

    def __init__(self, network: nn.Module, spec: NetworkSpec, score: str, flips: bool) -> None:
        self.classifier, self.score = _wrapped(network, spec), score
        self.views = TestViews.of(spec.size, flips)
        make_detector(score, self.views, [self.classifier])  # refuses before any decoding

    def fit(self, inputs: TrainingInputs) -> FitResult:
        extractor, split = Extractor([self.classifier.to(inputs.device)]), inputs.held_out_split()
        fitted = fit_detectors(extractor, [self.score], self.views, split, inputs.options)
        result = FitResult(inputs, extractor, split, fitted[self.score], _RECORD)
        _warn_if_near_chance(result.held_out.guess == split.calibrate.labels, len(inputs.classes))
        return result


def _wrapped(network: nn.Module, spec: NetworkSpec) -> wrapped.Wrapped:
    if len(spec.mean) != 3 or len(spec.std) != 3 or min(spec.std) <= 0:
        raise DemurError("mean and std each take three numbers, and std must be above 0.")
    own = copy.deepcopy(network).float().cpu().eval().requires_grad_(False)
    example = torch.rand(2, 3, *spec.size, generator=torch.Generator().manual_seed(0))
    try:
        outputs = wrapped.logits_of(own(example)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise DemurError(
            f"The network cannot take RGB images of {spec.size[1]} x {spec.size[0]} pixels "
            f"({first_line(error)}). Give its size=."
        ) from error
    if outputs != spec.classes:
        raise DemurError(
            f"The network has {outputs} outputs but there are {spec.classes} classes. "
            "Give classes=[...], a name for each output in order."
        )
    with torch.random.fork_rng(devices=[]):
        architecture, arguments = wrapped.timm_description(own, example)
    layer = spec.layer or wrapped.last_linear_layer(own, example)
    spec = replace(spec, backbone=architecture, arguments=arguments, layer=layer)
    return wrapped.Wrapped(spec, own).eval()


def _warn_if_near_chance(correct: np.ndarray, classes: int) -> None:
    if correct.mean() < min(1.5 / classes, 0.6):
        warn(
            f"The network names only {correct.mean():.0%} of these images correctly. Check "
            "classes=, size=, mean= and std= against how it was trained."
        )
