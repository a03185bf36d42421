"""The same Model around a classifier that was trained elsewhere."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.base.devices import choose_device, explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.options import TrainOptions
from demur.calibration import splits
from demur.datasets.sources import Data, open_labelled, open_validation
from demur.datasets.store import decode_all
from demur.datasets.survey import survey
from demur.fitting import class_order
from demur.fitting.inputs import TrainingInputs, origin_of
from demur.fitting.wrapped import WrappedStrategy
from demur.images.decode import Preprocess
from demur.images.depth import Levels
from demur.model.model import Model
from demur.networks.backbones.pretrained import PHOTO_SIDE
from demur.networks.network import NetworkSpec
from demur.networks.wrap.copying import unwrapped

_CHECKED_PER_CLASS = 30


@sparing_the_host()
@explaining_out_of_memory("Lower size=, or give fewer images.")
def wrap(
    network: nn.Module,
    data: Data,
    *,
    held_out: Data = None,
    classes: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    levels: tuple[float, float] | None = None,
    resize: str = "squash",
    layer: str | None = None,
    score: str = "msp-mahalanobis",
    false_alarm: float = 0.05,
    flips: bool = True,
    device: str = "auto",
    seed: int = 0,
) -> Model:
    """Give a PyTorch classifier scores, a threshold, evaluation and export. It is copied.

    Args:
        data: the labelled images that the score is fitted on, usually its training set.
        held_out: known images that it never trained on, for the threshold; by default val/.
        classes: the names of its outputs, in order; by default its own, such as `id2label`, or
            else as ImageFolder sorts them. A single output is the logit of the second of two.
        size: its input's side, or height and width; by default a timm model's, else the images'.
        mean, std: its normalisation of pixels from 0 to 1; by default a timm model's, else none.
        levels: the 16-bit or float values that it knows as 0 and 1; by default as for `train`.
        layer: where its features are: what enters a linear layer, or leaves any other. By
            default the last linear layer to run.
        resize, score, false_alarm, flips, device, seed: as for `train`.
    """
    if not isinstance(network, nn.Module):
        raise DemurError(
            f"wrap takes a torch.nn.Module, not a {type(network).__name__}. For a state_dict, or "
            "a TorchScript or exported network, build the module and load the weights into it."
        )
    started, network = time.monotonic(), unwrapped(network)
    options = TrainOptions(
        score=score, false_alarm=false_alarm, flips=flips, resize=resize, seed=seed
    )
    dataset = open_labelled(data, "train")
    held = open_validation(data) if held_out is None else open_labelled(held_out, "val")
    found, published = survey(dataset), getattr(network, "pretrained_cfg", {})
    own = (found.height, found.width) if found.side <= PHOTO_SIDE else (PHOTO_SIDE, PHOTO_SIDE)
    fixed = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if size is None:
        size = fixed or tuple(published.get("input_size", (3, *own))[1:])
    height, width = np.broadcast_to(size, 2).tolist()
    preprocess = Preprocess(height, width, resize, _levels(levels, found.levels))
    declared = class_order.declared_names(network, dataset, classes)
    names = declared or class_order.usual_order(dataset)
    spec = NetworkSpec(
        "",
        len(names),
        (height, width),
        _numbers(published.get("mean", 0) if mean is None else mean),
        _numbers(published.get("std", 1) if std is None else std),
        wrapped=True,
        layer=layer,
    )
    strategy, chosen = WrappedStrategy(network, spec, score, flips), choose_device(device)
    images = decode_all(dataset, preprocess).among(names)
    sample = images.subset(splits.spread_sample(images.labels, _CHECKED_PER_CLASS * len(names)))
    probabilities = strategy.probabilities(sample, chosen)
    names = class_order.checked_order(names, sample.labels, probabilities, declared is not None)
    images = images.among(names)
    validation = None if held is None else decode_all(held, preprocess).among(names)
    if validation is None:
        warn(
            "The threshold is set on a part of these images. If the network trained on them, it "
            "will raise more false alarms than asked: give held_out=, or a val/ folder."
        )
    else:
        images = splits.without_overlap(images, validation)
    origin = origin_of(data, dataset)
    inputs = TrainingInputs(options, chosen, preprocess, images, validation, None, origin, started)
    return Model(replace(strategy.fit(inputs).model.parts, approximate=validation is None))


def _levels(given: tuple[float, float] | None, found: Levels) -> Levels:
    if given is None:
        if span := found.own_range:
            warn(
                f"Deep pixels from {span[0]:g} to {span[1]:g} reach the network as 0 to 1. If it "
                "was trained on another scale, give levels=(black, white)."
            )
        return found
    if len(given) != 2 or not given[0] < given[1]:
        raise DemurError("levels takes the values of black and white, such as (0, 65535).")
    span = float(given[0]), float(given[1])
    return Levels(span, span)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
