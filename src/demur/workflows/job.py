"""Training data opened, checked and decoded, with the recipe chosen for it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from demur.base.errors import DemurError
from demur.base.options import TrainOptions
from demur.base.progress import say, warn
from demur.base.text import listing
from demur.calibration.conformal import images_needed
from demur.data import splits
from demur.data.dataset import Dataset
from demur.data.decode import Preprocess
from demur.data.sources import Data, open_labelled, open_unlabelled, open_validation
from demur.data.splits import LEAST_TUNE, Split
from demur.data.store import Store, decode_all
from demur.data.survey import survey
from demur.scores.detector import Setup
from demur.scores.registry import make_detector
from demur.training import distributed
from demur.workflows import budget
from demur.workflows.choosing import FROZEN, Choice, check_recipe, choose
from demur.workflows.planning import plan_preprocess

_FEW_IN_A_CLASS = 5
_HEAVY_IMBALANCE = 20


@dataclass(frozen=True, eq=False)
class Job:
    options: TrainOptions
    device: torch.device
    choice: Choice
    preprocess: Preprocess
    images: Store
    validation: Store | None
    outliers: Store | None
    origin: str | None
    started: float

    @property
    def classes(self) -> tuple[str, ...]:
        return self.images.dataset.classes

    @property
    def needed(self) -> int:
        return images_needed(self.options.false_alarm)

    def without(self, left_out: str) -> "Job":
        classes = [name for name in self.classes if name != left_out]
        validation = self.validation and self.validation.among(classes)
        return replace(self, images=self.images.among(classes), validation=validation)

    def resized(self, side: int) -> "Job":
        preprocess = replace(self.preprocess, height=side, width=side)
        validation = self.validation and decode_all(self.validation.dataset, preprocess)
        images = decode_all(self.images.dataset, preprocess)
        return replace(self, preprocess=preprocess, images=images, validation=validation)

    def split(self) -> Split:
        rate, seed = self.options.false_alarm, self.options.seed
        if self.validation is not None:
            check_enough(len(self.validation), self.needed + LEAST_TUNE, rate, " in val/")
            return splits.split_held_out(self.images, self.validation, self.needed, seed)
        check_enough(len(self.images), self.needed + LEAST_TUNE + 2 * len(self.classes), rate)
        return splits.hold_out(self.images, self.needed, self.options.folds, seed)


def prepare(data: Data, options: TrainOptions, device: torch.device, outliers: Data = None) -> Job:
    started = time.monotonic()
    check_recipe(options.recipe)
    if options.score is not None:
        make_detector(options.score, Setup.of((32, 32)))
    by_folder = options.folds == "group"
    dataset = open_labelled(data, "train", options.data_root, by_folder)
    held = open_validation(data, by_folder)
    _check_two_classes(dataset)
    if by_folder and (dataset.groups is None or not any(dataset.groups)):
        raise DemurError(
            "--folds group needs groups: a 'group' column in a CSV, `groups` in an .npz, or "
            "subfolders inside the class folders."
        )
    found = survey(dataset)
    choice = choose(options, found, len(dataset))
    preprocess = plan_preprocess(choice, options, found)
    if choice.recipe == FROZEN and options.minutes is not None and options.size is None:
        count = len(dataset) + len(held or ())
        side = budget.frozen_side(choice, preprocess.height, count, options.minutes * 60, device)
        preprocess = replace(preprocess, height=side, width=side)
    with distributed.first_on_each_machine_first():
        images, validation = decode_known(dataset, held, preprocess)
    _check_two_classes(images.dataset)
    _warn_of_thin_classes(images)
    extra = None
    if options.outliers is not None:
        given = options.outliers if outliers is None else outliers
        extra = decode_all(open_unlabelled(given, options.data_root, "train"), preprocess)
    say(f"{len(images):,} images in {len(images.dataset.classes)} classes.")
    say(f"Recipe {choice.recipe} with {choice.backbone}. {choice.why}".strip())
    origin = origin_of(data, dataset)
    return Job(options, device, choice, preprocess, images, validation, extra, origin, started)


def origin_of(data: Data, dataset: Dataset) -> str | None:
    """The DATA to record: a folder with train/ and val/ is recorded whole."""
    is_folder = isinstance(data, str | Path) and Path(data).is_dir()
    return str(Path(data).absolute()) if is_folder else dataset.origin


def decode_known(
    dataset: Dataset, held: Dataset | None, preprocess: Preprocess
) -> tuple[Store, Store | None]:
    images = decode_all(dataset, preprocess)
    validation = None if held is None else decode_all(held, preprocess)
    if validation is not None:
        images = splits.without_overlap(images, validation)
    counts = np.bincount(images.labels, minlength=len(dataset.classes))
    classes = [name for name, count in zip(dataset.classes, counts, strict=True) if count]
    if empty := [name for name in dataset.classes if name not in classes]:
        warn(f"Left out classes with no usable training image: {listing(empty)}.")
    if validation is not None:
        if strangers := [name for name in validation.dataset.classes if name not in classes]:
            warn(f"Left out classes that are in val/ but not in train/: {listing(strangers)}.")
        validation = validation.among(classes)
    return images.among(classes), validation


def check_enough(count: int, needed: int, false_alarm: float, where: str = "") -> None:
    if count < needed:
        raise DemurError(
            f"Too few images for a false-alarm rate of {false_alarm:g}: at least {needed} are "
            f"needed{where}, of which {images_needed(false_alarm)} set the threshold, and there "
            f"are {count}. Add images or raise --false-alarm."
        )


def _check_two_classes(dataset: Dataset) -> None:
    present = [dataset.classes[label] for label in np.unique(dataset.required_labels())]
    if len(present) < 2:
        raise DemurError(
            f"Training needs at least two classes, but {dataset.name} has only one class "
            f"with images: {listing(present)}. Is this the folder that holds the class folders?"
        )


def _warn_of_thin_classes(images: Store) -> None:
    classes, counts = images.dataset.classes, np.bincount(images.labels)
    if thin := [name for name, n in zip(classes, counts, strict=True) if n < _FEW_IN_A_CLASS]:
        warn(
            f"Fewer than {_FEW_IN_A_CLASS} images in {listing(thin)}. Such a class is often "
            "missed or called unknown; add images."
        )
    if counts.max() >= _HEAVY_IMBALANCE * counts.min():
        warn(
            f"The classes are heavily imbalanced: '{classes[counts.argmax()]}' has {counts.max()} "
            f"images and '{classes[counts.argmin()]}' {counts.min()}. The false-alarm rate holds "
            "over all images; `demur calibrate --per-class` makes it hold for each class."
        )
