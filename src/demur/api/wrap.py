"""The same Model around a classifier that was trained elsewhere."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from demur.base.devices import choose_device, explaining_out_of_memory
from demur.base.errors import DemurError
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.base.messages import say
from demur.base.options import TrainOptions
from demur.calibration import splits
from demur.datasets.options import DataOptions
from demur.datasets.resolve import Data, resolve
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.survey import survey
from demur.fitting import class_order
from demur.fitting.inputs import TrainingInputs, origin_of
from demur.fitting.wrapped import WrappedStrategy
from demur.images.decode import Preprocess
from demur.images.depth import Levels
from demur.model.model import Model
from demur.model.seen import SeenImages, Traces
from demur.networks.backbones.pretrained import PHOTO_SIDE
from demur.networks.network import NetworkSpec
from demur.networks.wrap.copying import unwrapped

_CHECKED_PER_CLASS = 30
_PLAIN_RANGES = {(0, 1), (0, 255), (0, 65535)}  # each has one usual way to become 0 to 1


@listing_options
@sparing_the_host()
@explaining_out_of_memory("Lower size=, or give fewer images.")
def wrap(
    network: nn.Module,
    data: Data,
    *,
    held_out: Data = None,
    unseen: bool = False,
    classes: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    levels: tuple[float, float] | None = None,
    resize: str = "squash",
    layer: str | None = None,
    score: str = "msp-mahalanobis",
    false_alarm: float = 0.05,
    flips: bool | None = None,
    check: bool = True,
    device: str = "auto",
    seed: int = 0,
    **options: Unpack[DataKwargs],
) -> Model:
    """Give a PyTorch classifier scores, a threshold, evaluation and export. It is copied.

    Args:
        data: the labelled images that the score is fitted on, usually its training set.
        held_out: known images that it never trained on, for the threshold; by default val/.
        unseen: says that it never trained on `data` either, so that a share of `data` may set the
            threshold.
        classes: the names of its outputs, in order; by default its own, such as `id2label`, or
            else as ImageFolder sorts them. A single output is the logit of the second of two.
        size: its input's side, or height and width; by default a timm model's, else the images'.
        mean, std: its normalisation of pixels from 0 to 1; by default a timm model's, else none.
        levels: the 16-bit or float values that it knows as 0 and 1; needed unless the images
            span 0 to 1, 255 or 65535.
        layer: where its features are: what enters a linear layer, or leaves any other. By
            default the linear layer that gives the logits, or else the last one to run.
        flips: whether mirrored views help to score; by default where they keep its answers.
        check: False accepts a network whose answers speak against `classes`, `mean` and `std`.
        resize, score, false_alarm, device, seed: as for `train`.
    """
    if not isinstance(network, nn.Module):
        raise DemurError(
            f"wrap takes a torch.nn.Module, not a {type(network).__name__}. For a state_dict, or "
            "a TorchScript or exported network, build the module and load the weights into it."
        )
    started, network = time.monotonic(), unwrapped(network)
    given = {"score": score, "false_alarm": false_alarm, "resize": resize, "seed": seed}
    settings = TrainOptions.gather({**given, "flips": flips, **data_keywords(options)})
    reading = DataOptions.of(settings)
    dataset = (in_data := resolve(data, reading)).labelled("train")
    if held_out is None and "val" not in in_data and not unseen:
        raise DemurError(
            "A threshold that is set on images the network trained on raises too many false "
            "alarms. Give held_out=, known images that it has never seen; or, if it has not seen "
            "these, say unseen=True."
        )
    held = None
    if held_out is not None or "val" in in_data:
        held = (in_data if held_out is None else resolve(held_out, reading)).labelled("val")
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
    strategy, chosen = WrappedStrategy(network, spec, score), choose_device(device)
    images = decode_all(dataset, preprocess).among(names)
    sample = images.subset(splits.spread_sample(images.labels, _CHECKED_PER_CLASS * len(names)))
    strategy.settle_lone_output(sample, chosen)
    if check:
        answers = strategy.probabilities(sample, chosen)
        names = class_order.checked_order(names, sample.labels, answers, declared is not None)
        images, sample = images.among(names), sample.among(names)
        if mean is None and std is None and "mean" not in published:
            strategy.check_scaling(sample, chosen)
        strategy.check_accuracy(sample, chosen)
    if flips is None:
        settings = replace(settings, flips=strategy.survives_mirroring(sample, chosen))
    validation = None if held is None else decode_all(held, preprocess).among(names)
    if validation is not None and unseen:
        images = splits.without_overlap(images, validation)
    elif validation is not None:
        validation = _without_seen(validation, images)
    origin = origin_of(data, dataset)
    inputs = TrainingInputs(settings, chosen, preprocess, images, validation, None, origin, started)
    return strategy.fit(inputs).model


def _without_seen(held: DecodedImages, trained_on: DecodedImages) -> DecodedImages:
    """Unlike `train`, `wrap` cannot take an image out of the network's training."""
    is_seen = SeenImages.of(trained_on).recognises(Traces.of(held), held.labels)
    if is_seen.all():
        raise DemurError("Every held-out image is a copy of one that the network trained on.")
    if is_seen.any():
        say(f"Left out {is_seen.sum():,} held-out images that are copies of training images.")
    return held.subset(np.flatnonzero(~is_seen))


def _levels(given: tuple[float, float] | None, found: Levels) -> Levels:
    if given is None:
        for span in (found.integer, found.floating):
            if span is None or span in _PLAIN_RANGES:
                continue
            raise DemurError(
                f"These images are deeper than 8 bits, with values from {span[0]:g} to "
                f"{span[1]:g}. Give levels=(black, white), the values that the network knows as "
                "0 and 1, such as (0, 65535)."
            )
        return found
    if len(given) != 2 or not given[0] < given[1]:
        raise DemurError("levels takes the values of black and white, such as (0, 65535).")
    span = float(given[0]), float(given[1])
    return Levels(span, span)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
