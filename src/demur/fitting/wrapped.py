"""A classifier that was trained elsewhere: only its score is fitted."""

import re
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.datasets.store import DecodedImages
from demur.features.outputs import Needs
from demur.fitting.detectors import fit_detectors
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.strategy import FitResult
from demur.networks.network import NetworkSpec
from demur.networks.wrap import probing, wrapped
from demur.networks.wrap.copying import own_copy, unwrapped
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector

_RECORD = {"recipe": "wrapped", "why": "The network was trained elsewhere.", "pretrained": False}


class WrappedStrategy:
    refits_quickly = False

    def __init__(self, network: nn.Module, spec: NetworkSpec, score: str, flips: bool) -> None:
        self.classifier, self.score = _wrapped(network, spec), score
        self.views = TestViews.of(spec.size, flips)
        needs = make_detector(score, self.views, [self.classifier]).needs  # before any decoding
        looks_inside = any(part.layers or part.gram_orders for part in needs.flat())
        if looks_inside and self.classifier.reading.needs_two_images:
            raise DemurError(
                f"The network fails on a batch of one image, which the score '{score}' needs. "
                "Use flatten(1) in place of squeeze()."
            )

    def probabilities(self, images: DecodedImages, device: torch.device) -> np.ndarray:
        """The network's own, (images, classes)."""
        outputs = Extractor([self.classifier.to(device)]).all(images, Needs(), "Checking classes")
        return outputs.logits.softmax(dim=1).cpu().numpy()

    def fit(self, inputs: TrainingInputs) -> FitResult:
        inputs = with_near_copies_grouped(inputs, describe=None)
        extractor, split = Extractor([self.classifier.to(inputs.device)]), inputs.held_out_split()
        fitted = fit_detectors(extractor, [self.score], self.views, split, inputs.options)
        result = FitResult(inputs, extractor, split, fitted[self.score], _RECORD)
        _warn_if_near_chance(result.held_out.guess == split.calibrate.labels, len(inputs.classes))
        return result


def _wrapped(network: nn.Module, spec: NetworkSpec) -> wrapped.Wrapped:
    if not {len(spec.mean), len(spec.std)} <= {1, 3} or min(spec.std) <= 0:
        raise DemurError("mean and std each take one or three numbers, and std must be above 0.")
    own = own_copy(unwrapped(network))
    with torch.random.fork_rng(devices=[]):
        example = probing.example_for(own, spec.size)
        reading = probing.reading_for(own, example, spec.classes)
        architecture, arguments = "", reading.as_arguments()
        if not arguments:
            architecture, arguments = wrapped.timm_description(own, example)
    layer = spec.layer or wrapped.last_linear_layer(own, example)
    if layer not in dict(own.named_modules()):  # named as it is inside the wrappers
        layer = re.sub(r"^(module\.|_orig_mod\.)+", "", layer)
    mean, std = (_for_channels(values, example.shape[1]) for values in (spec.mean, spec.std))
    spec = replace(
        spec, backbone=architecture, arguments=arguments, layer=layer, mean=mean, std=std
    )
    return wrapped.Wrapped(spec, own).eval()


def _for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (sum(values) / len(values),) * channels


def _warn_if_near_chance(correct: np.ndarray, classes: int) -> None:
    if correct.mean() < min(1.5 / classes, 0.6):
        warn(
            f"The network names only {correct.mean():.0%} of these images correctly. Check "
            "classes=, size=, mean= and std= against how it was trained."
        )
