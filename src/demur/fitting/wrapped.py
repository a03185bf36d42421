"""A classifier that was trained elsewhere: only its score is fitted."""

import re
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from demur.augment.fixed_views import PLAIN, View
from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.datasets.store import DecodedImages
from demur.features.outputs import Needs
from demur.fitting.class_order import is_undecided
from demur.fitting.detectors import fit_detectors
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.near_copies import with_near_copies_grouped
from demur.fitting.strategy import FitResult
from demur.networks.backbones.pretrained import IMAGENET_MEAN, IMAGENET_STD
from demur.networks.network import NetworkSpec
from demur.networks.wrap import probing, wrapped
from demur.networks.wrap.copying import own_copy, unwrapped
from demur.scores.detector import TestViews
from demur.scores.registry import make_detector

_RECORD = {"recipe": "wrapped", "why": "The network was trained elsewhere.", "pretrained": False}
_USUAL_SCALINGS = ((IMAGENET_MEAN, IMAGENET_STD), ((0.5,), (0.5,)), ((0.0,), (1 / 255,)))
_ON_ENERGY = ("energy", "react")
_CLEAR_CHANGE = 0.2  # of a share of images; over twice its standard error on 30 of them


class WrappedStrategy:
    refits_quickly = False

    def __init__(self, network: nn.Module, spec: NetworkSpec, score: str) -> None:
        self.classifier, self.score = _wrapped(network, spec), score
        self._check_score()  # before any decoding

    def _check_score(self) -> None:
        score, views = self.score, TestViews.of(self.classifier.spec.size)
        detector = make_detector(score, views, [self.classifier])
        if self.classifier.reading.probabilities and any(map(detector.spec.has, _ON_ENERGY)):
            raise DemurError(
                f"The network gives only probabilities, whose energy is always 0, so the score "
                f"'{score}' cannot work. Choose another score, or remove the final softmax."
            )
        needs = detector.needs
        looks_inside = any(part.layers or part.gram_orders for part in needs.flat())
        if looks_inside and self.classifier.reading.needs_two_images:
            raise DemurError(
                f"The network fails on a batch of one image, which the score '{score}' needs. "
                "Use flatten(1) in place of squeeze()."
            )

    def settle_lone_output(self, images: DecodedImages, device: torch.device) -> None:
        """It is a probability if real images spread it between 0 and 1, and never beyond."""
        spec, reading = self.classifier.spec, self.classifier.reading
        if spec.classes != 2 or reading.logits_layer or reading.probabilities:
            return
        logits = _logits(self.classifier, images, device)
        values = logits[:, 1] - logits[:, 0]
        if not logits.sum(dim=1).any() and 0 <= values.min() < 0.5 < values.max() <= 1:
            say("The network returns a probability, so its log-odds stand in for its logit.")
            spec = replace(spec, arguments=replace(reading, probabilities=True).as_arguments())
            self.classifier = wrapped.Wrapped(spec, self.classifier.network).eval()
            self._check_score()

    def probabilities(
        self, images: DecodedImages, device: torch.device, view: View = PLAIN
    ) -> np.ndarray:
        """The network's own, (images, classes)."""
        return _probabilities(self.classifier, images, device, view)

    def check_scaling(self, images: DecodedImages, device: torch.device) -> None:
        """For a network that was given no mean and std: would another usual pair suit it?"""
        spec = self.classifier.spec
        accuracy = np.mean(self.probabilities(images, device).argmax(1) == images.labels)
        if accuracy + _CLEAR_CHANGE > 1:
            return
        for mean, std in _USUAL_SCALINGS:
            channels = len(spec.mean)
            scaled = replace(
                spec, mean=_for_channels(mean, channels), std=_for_channels(std, channels)
            )
            other = wrapped.Wrapped(scaled, self.classifier.network).eval()
            answers = _probabilities(other, images, device)
            better = np.mean(answers.argmax(1) == images.labels)
            if better >= max(0.6, accuracy + _CLEAR_CHANGE) and not is_undecided(answers):
                raise DemurError(
                    f"The network names {accuracy:.0%} of these images correctly on pixels from 0 "
                    f"to 1, and {better:.0%} with mean={mean}, std={std}. Give the mean= and std= "
                    "that it was trained with."
                )

    def check_accuracy(self, images: DecodedImages, device: torch.device) -> None:
        answers = self.probabilities(images, device)
        accuracy = np.mean(answers.argmax(1) == images.labels)
        if accuracy >= min(1.5 / answers.shape[1], 0.6):
            return
        found = f"The network names only {accuracy:.0%} of these images correctly"
        if not is_undecided(answers):
            raise DemurError(
                f"{found}, which is near chance. Check classes=, size=, mean= and std= against "
                "how it was trained. If they are right, give check=False."
            )
        warn(f"{found}, and favours no class, as before training. Were its weights loaded?")

    def survives_mirroring(self, images: DecodedImages, device: torch.device) -> bool:
        """Whether every class is named about as well in a mirror."""
        plain, mirrored = (
            self.probabilities(images, device, view).argmax(1) == images.labels
            for view in (PLAIN, View(mirror=True))
        )
        lost = np.bincount(images.labels, plain.astype(float) - mirrored)
        return bool(np.all(lost <= _CLEAR_CHANGE * np.bincount(images.labels)))

    def fit(self, inputs: TrainingInputs) -> FitResult:
        inputs = with_near_copies_grouped(inputs, describe=None)
        extractor, split = Extractor([self.classifier.to(inputs.device)]), inputs.held_out_split()
        views = TestViews.of(self.classifier.spec.size, bool(inputs.options.flips))
        fitted = fit_detectors(extractor, [self.score], views, split, inputs.options)
        return FitResult(inputs, extractor, split, fitted[self.score], _RECORD)


def _probabilities(
    classifier: wrapped.Wrapped, images: DecodedImages, device: torch.device, view: View = PLAIN
) -> np.ndarray:
    return _logits(classifier, images, device, view).softmax(dim=1).cpu().numpy()


def _logits(
    classifier: wrapped.Wrapped, images: DecodedImages, device: torch.device, view: View = PLAIN
) -> torch.Tensor:
    extractor = Extractor([classifier.to(device)])
    outputs = extractor.all(images, Needs(views=(view,)), "Checking the network")
    return outputs.at(view).logits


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
    layer = spec.layer or wrapped.last_linear_layer(own, example, reading)
    if layer not in dict(own.named_modules()):  # named as it is inside the wrappers
        layer = re.sub(r"^(module\.|_orig_mod\.)+", "", layer)
    mean, std = (_for_channels(values, example.shape[1]) for values in (spec.mean, spec.std))
    spec = replace(
        spec, backbone=architecture, arguments=arguments, layer=layer, mean=mean, std=std
    )
    made = wrapped.Wrapped(spec, own).eval()
    channels_last = wrapped.has_channels_last(own, made.layer, example)
    made.spec = replace(spec, channels_last=channels_last, probe=made.probe())
    return made


def _for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (sum(values) / len(values),) * channels
