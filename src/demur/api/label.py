"""From unlabelled images to labels, and from those to a model."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from demur.api.review import review
from demur.api.teach import check_teachable, teach
from demur.api.train import train
from demur.base.errors import DemurError
from demur.base.host import sparing_the_host
from demur.base.options import TrainOptions
from demur.base.outputs import check_outputs
from demur.base.progress import progress
from demur.base.text import counted
from demur.datasets import columns
from demur.datasets.dataset import Dataset
from demur.datasets.labels import meaning
from demur.datasets.readers import folders
from demur.datasets.resolve import Data
from demur.datasets.store import report_unreadable
from demur.datasets.unlabelled import every_image
from demur.labelling import table
from demur.labelling.choosing import rows_to_label
from demur.labelling.describing import Describer, on_frozen_backbone
from demur.labelling.labels import Labels
from demur.labelling.pool import Pool
from demur.labelling.session import Goal, Session
from demur.model.model import Model, load


@sparing_the_host()
def next_to_label(
    images: Data,
    labels: Iterable[Any] | None,
    count: int,
    *,
    recipe: str = "auto",
    backbone: str | None = None,
    device: str = "auto",
) -> list[int]:
    """The positions of the images whose labels would teach a model most, the best first.

    Labelled and unreadable images are never among them, so there may be fewer than `count`.
    Several small rounds, each with the labels so far, do better than one large one.

    Args:
        images: paths, PIL images or arrays; or any DATA, in the order in which `predict` takes it.
        labels: for each image its class, or None (also NaN or ""). None alone: no labels yet.
        recipe, backbone: as you will give them to `train`, which then finds the features cached.
    """
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
        raise DemurError(f"`count` takes a whole number of 0 or more, not {count!r}.")
    dataset = every_image(images, split="train")
    given = [None] * len(dataset) if labels is None else list(labels)
    if len(given) != len(dataset):
        raise DemurError(f"There are {len(dataset)} images but {len(given)} labels.")
    names = [meaning(columns.text(label)) or None for label in given]
    if not count or None not in names:
        return []
    options = TrainOptions.gather({"recipe": recipe, "backbone": backbone, "device": device})
    pool = Pool(len(dataset))
    with progress("Features of images", len(dataset)) as advance:
        for batch in Describer.planned(dataset, options).batches(dataset, np.arange(len(dataset))):
            pool.add(batch)
            advance(len(batch.numbers) + len(batch.errors))
    skipped = [(dataset.path(row), why) for row, why in pool.errors.items()]
    report_unreadable(skipped, len(dataset), dataset)
    read = np.flatnonzero(pool.is_read)
    return read[rows_to_label(pool.vectors[read], [names[row] for row in read], count)].tolist()


def open_session(
    folder: Path,
    output: Path,
    start: Path | None = None,
    labels_file: Path | None = None,
    device: str = "auto",
    **training: Any,
) -> Session:
    """What `demur label` serves. `training` holds options of `train`, where no model is taught."""
    training = {name: value for name, value in training.items() if value is not None}
    if not folder.is_dir():
        raise DemurError(f"There is no folder '{folder}'.")
    if start is not None and training:
        option = "--" + next(iter(training)).replace("_", "-")
        raise DemurError(f"{option} is for a new model. With --model, that model's own holds.")
    path = table.place_for(folder, output, labels_file)
    if path.resolve() == output.resolve():
        raise DemurError(f"Cannot write both the labels and the model to {output}.")
    check_outputs(model=output, inputs=[start])
    dataset = folders.read_unlabelled(folder, folder.name)
    images = [Path(dataset.path(row)) for row in range(len(dataset))]
    if start is None:
        options = on_frozen_backbone(TrainOptions.gather({**training, "device": device}))
        training |= {"recipe": options.recipe, "device": device}
        labels, goal = Labels(path, images), Goal(output, partial(_train, output, training))
        return Session(folder, images, labels, Describer.planned(dataset, options), goal)
    check_teachable(model := load(start, device=device))
    known = model.state.held_out
    goal = Goal(
        output,
        partial(_teach, output, model),
        lambda paths: review(model, Dataset.of(folder.name, paths), cache=True),
        None if known is None else (known.features, known.guesses),
    )
    labels = Labels(path, images, model.classes)
    return Session(folder, images, labels, Describer.of_model(model), goal)


def _train(
    output: Path, options: dict[str, Any], named: dict[Path, str], refused: list[Path]
) -> str:
    if len(set(named.values())) < 2:
        raise DemurError("A model needs labelled images of two classes or more.")
    data = list(named), list(named.values())
    return _saved(output, train(data, output, outliers=refused or None, **options))


def _teach(output: Path, start: Model, named: dict[Path, str], refused: list[Path]) -> str:
    if not (named or refused):
        raise DemurError("There is nothing to teach yet. Name or refuse some images.")
    if start.state.is_one_class:  # to such a model, every other kind is a fault
        refused = refused + [image for image, name in named.items() if name not in start.classes]
        named = {image: name for image, name in named.items() if name in start.classes}
    data = (list(named), list(named.values())) if named else None
    model = teach(start, data, outliers=refused or None)
    model.save(output)
    return _saved(output, model)


def _saved(output: Path, model: Model) -> str:
    info = model.info()
    if len(model.classes) < 2:
        return f"Saved {output}."
    return (
        f"Saved {output}, with {len(model.classes)} classes. Its accuracy is "
        f"{info['accuracy']:.0%} on {counted(info['images']['calibrate'], 'held-out label')}; "
        "expect less on new images."
    )
