"""The same Model around a classifier that was trained elsewhere."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from demur.base.devices import choose_device
from demur.base.errors import DemurError, first_line
from demur.base.options import TrainOptions
from demur.base.progress import warn
from demur.base.text import canonical, listing
from demur.data import splits
from demur.data.dataset import Dataset
from demur.data.decode import Preprocess
from demur.data.sources import Data, open_labelled, open_validation
from demur.data.store import decode_all
from demur.data.survey import survey
from demur.model.model import Model
from demur.networks import wrapped
from demur.networks.network import NetworkSpec
from demur.networks.pretrained import PHOTO_SIDE
from demur.scores.detector import Setup
from demur.scores.registry import make_detector
from demur.workflows.choosing import Choice
from demur.workflows.extracting import Extractor
from demur.workflows.job import Job, origin_of
from demur.workflows.scoring import fit_on_split
from demur.workflows.trained import assemble


def wrap(
    network: nn.Module,
    data: Data,
    *,
    held_out: Data = None,
    classes: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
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
        classes: the names of its outputs, in order; by default as ImageFolder sorts them.
        size: its input's side, or height and width; by default a timm model's, else the images'.
        mean, std: its normalisation of RGB from 0 to 1; by default a timm model's, else none.
        layer: where its features are: what enters a linear layer, or leaves any other. By
            default the last linear layer to run.
    """
    if not isinstance(network, nn.Module):
        raise DemurError(f"wrap takes a torch.nn.Module, not a {type(network).__name__}.")
    started = time.monotonic()
    options = TrainOptions(
        score=score, false_alarm=false_alarm, flips=flips, resize=resize, seed=seed
    )
    dataset = open_labelled(data, "train")
    held = open_validation(data) if held_out is None else open_labelled(held_out, "val")
    found, published = survey(dataset), getattr(network, "pretrained_cfg", {})
    own = (found.height, found.width) if found.side <= PHOTO_SIDE else (PHOTO_SIDE, PHOTO_SIDE)
    fixed = getattr(getattr(network, "patch_embed", None), "img_size", None)
    size = size or fixed or tuple(published.get("input_size", (3, *own))[1:])
    height, width = (size, size) if isinstance(size, int) else size
    preprocess = Preprocess(height, width, resize, found.levels)
    names = _class_names(dataset, classes)
    spec = NetworkSpec(
        "",
        len(names),
        (height, width),
        tuple(map(float, published.get("mean", (0, 0, 0)) if mean is None else mean)),
        tuple(map(float, published.get("std", (1, 1, 1)) if std is None else std)),
        wrapped=True,
        layer=layer,
    )
    classifier = _wrapped(network, spec).to(choose_device(device))
    setup = Setup.of(spec.size, flips)
    detector = make_detector(score, setup, [classifier])

    images = decode_all(dataset, preprocess).among(names)
    validation = None if held is None else decode_all(held, preprocess).among(names)
    if validation is None:
        warn(
            "The threshold is set on a part of these images. If the network trained on them, it "
            "will raise more false alarms than asked: give held_out=, or a val/ folder."
        )
    else:
        images = splits.without_overlap(images, validation)
    choice = Choice("wrapped", spec.backbone, None, "The network was trained elsewhere.")
    origin, chosen = origin_of(data, dataset), classifier.mean.device
    job = Job(options, chosen, choice, preprocess, images, validation, None, origin, started)
    extractor, split = Extractor([classifier]), job.split()
    calibrated = fit_on_split(extractor, {score: detector}, split, false_alarm)[score]
    trained = assemble(job, extractor, split, (score, setup), calibrated, {})
    _warn_if_near_chance(trained.held_out.correct, len(names))
    return Model(replace(trained.model.parts, approximate=validation is None))


def _class_names(dataset: Dataset, classes: Sequence[str] | None) -> list[str]:
    if classes is None:
        is_files = not isinstance(dataset.items, np.ndarray) and dataset.origin is not None
        return sorted(dataset.classes) if is_files else list(dataset.classes)
    names = [canonical(str(name)) for name in classes]
    if strangers := [name for name in dataset.classes if name not in names]:
        raise DemurError(f"The data has classes that are not in classes=: {listing(strangers)}.")
    return names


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
