"""The same Model around a classifier that was trained elsewhere."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from demur.base.devices import choose_device
from demur.base.errors import DemurError
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.options import TrainOptions
from demur.base.text import canonical, listing
from demur.data import splits
from demur.data.dataset import Dataset
from demur.data.decode import Preprocess
from demur.data.sources import Data, open_labelled, open_validation
from demur.data.store import decode_all
from demur.data.survey import survey
from demur.fitting.inputs import TrainingInputs, origin_of
from demur.fitting.wrapped import WrappedStrategy
from demur.model.model import Model
from demur.networks.network import NetworkSpec
from demur.networks.pretrained import PHOTO_SIDE


@sparing_the_host()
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
        resize, score, false_alarm, flips, device, seed: as for `train`.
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
    strategy, chosen = WrappedStrategy(network, spec, score, flips), choose_device(device)
    images = decode_all(dataset, preprocess).among(names)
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


def _class_names(dataset: Dataset, classes: Sequence[str] | None) -> list[str]:
    if classes is None:
        is_files = not isinstance(dataset.items, np.ndarray) and dataset.origin is not None
        return sorted(dataset.classes) if is_files else list(dataset.classes)
    names = [canonical(str(name)) for name in classes]
    if strangers := [name for name in dataset.classes if name not in names]:
        raise DemurError(f"The data has classes that are not in classes=: {listing(strangers)}.")
    return names
