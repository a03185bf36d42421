"""More images, corrections and classes for a finished model, without its training images."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import torch

from demur.base.devices import exact_float32
from demur.base.errors import DemurError
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords, listing_options
from demur.datasets.resolve import Data, resolve
from demur.datasets.store import decode_all
from demur.datasets.unlabelled import every_image
from demur.fitting.features import Extractor
from demur.model.model import Model, as_model
from demur.model.sources import reading_for, recalled
from demur.model.state import FORMAT_VERSION
from demur.teaching.classes import taught_classes
from demur.teaching.lesson import Lesson, forgotten_classes
from demur.teaching.patches import taught_heat_maps, taught_one_class


@listing_options
@sparing_the_host()
def teach(
    model: Model | PathLike,
    data: Data = None,
    *,
    outliers: Data = None,
    forget: str | Iterable[str] = (),
    **options: Unpack[DataKwargs],
) -> Model:
    """A new Model that has learnt from these images too. `model` is left as it was.

    The threshold and every bound are set again. `info()["taught"]` says what changed.

    Args:
        model: a frozen or one-class Model, or its file.
        data: labelled DATA; of a folder with splits, train/. A new name becomes a new class, and
            an image that the model already holds takes its new label.
        outliers: DATA of things to refuse.
        forget: classes to drop. One that is also in `data` starts again from those images.
    """
    model = as_model(model)
    check_teachable(model)
    state = recalled(model.state)
    reading = reading_for(state.record, state.classes, data_keywords(options))
    names = forget if isinstance(forget, Iterable) and not isinstance(forget, str) else [forget]
    forget = forgotten_classes(state, list(map(str, names)))
    if data is None and outliers is None and not forget:
        raise DemurError("There is nothing to teach. Give DATA, --outliers or --forget.")
    known = None if data is None else resolve(data, reading, state.classes).labelled("train")
    refused = None if outliers is None else every_image(outliers, reading, "train")
    decoded = [
        one if one is None else decode_all(one, state.preprocess) for one in (known, refused)
    ]
    lesson = Lesson.of(state, decoded[0], decoded[1], forget)
    with torch.no_grad(), exact_float32(state.networks[0].mean.device):
        if state.is_one_class:
            changed = taught_one_class(lesson)
        else:
            changed = taught_classes(lesson, Extractor.of(model))
            changed = replace(changed, **taught_heat_maps(lesson)) if state.heat else changed
    taught = Model(replace(changed, format_version=FORMAT_VERSION))
    taught.bf16 = model.bf16
    return taught


def check_teachable(model: Model) -> None:
    state = model.state
    if state.is_teachable:
        return
    if not state.networks[0].spec.frozen:
        raise DemurError(
            "This model's network was trained on its images, and cannot learn more without them. "
            "Run `demur train` on the old and the new images together. With --recipe frozen, the "
            "model can be taught from then on."
        )
    if not (state.is_one_class or state.detector.can_cross_fit):
        raise DemurError(
            f"The score '{state.score}' needs the training images themselves. Run `demur train` "
            "on the old and the new images together. Without --score, the model can be taught "
            "from then on."
        )
    raise DemurError(
        "This model file is from an earlier demur, and holds no features to learn from. Run "
        "`demur train` once more, on the old and the new images; that model can be taught."
    )
