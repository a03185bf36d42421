"""Training data: opened, checked and decoded."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from demur.base.errors import DemurError, NoLabelsError
from demur.base.messages import say, warn
from demur.base.options import TrainOptions
from demur.base.text import listing
from demur.calibration import splits
from demur.calibration.conformal import images_needed
from demur.calibration.splits import LEAST_TUNE, CrossFitSplit, HeldOutSplit
from demur.datasets import checks
from demur.datasets.dataset import Dataset
from demur.datasets.resolve import Data, DataOptions, resolve
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.unlabelled import every_image
from demur.fitting.risk_control import Promises
from demur.images.decode import Preprocess
from demur.training import distributed

_GOOD = "good"  # the one class of images that come without a label
_IF_ALL_GOOD = "To learn from good images alone, add --one-class."


class TooFewClassesError(DemurError):
    """Only --one-class learns from one."""


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Listed, but not yet decoded: the size to decode at depends on the plan."""

    images: Dataset
    validation: Dataset | None
    outliers: Dataset | None
    origin: str | None
    started: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, eq=False)
class TrainingInputs:
    options: TrainOptions
    device: torch.device
    preprocess: Preprocess
    images: DecodedImages
    validation: DecodedImages | None
    outliers: DecodedImages | None
    origin: str | None  # the DATA that opens these again
    started: float
    near_copies: int | None = None  # how many images have one, once that has been searched
    most_held_of_class: float = splits.MOST_HELD_OF_CLASS

    @property
    def classes(self) -> tuple[str, ...]:
        return self.images.dataset.classes

    @property
    def skipped(self) -> tuple[tuple[str, str], ...]:
        sets = filter(None, (self.images, self.validation, self.outliers))
        return tuple(one for images in sets for one in images.skipped)

    def without(self, left_out: str) -> "TrainingInputs":
        """For a run that starts now, and so has all of --minutes."""
        classes = [name for name in self.classes if name != left_out]
        validation = self.validation and self.validation.among(classes)
        images = self.images.among(classes)
        return replace(self, images=images, validation=validation, started=time.monotonic())

    @property
    def promises(self) -> Promises:
        return Promises(self.options.false_alarm, self.options.max_error, self.options.coverage)

    def held_out_split(self) -> HeldOutSplit:
        rate, seed = self.options.false_alarm, self.options.seed
        needed = images_needed(rate)
        to_calibrate = max([needed, *self.promises.needs.values()])
        if self.validation is not None:
            _check_enough(len(self.validation), needed + LEAST_TUNE, rate, " in val/")
            self.promises.check(len(self.validation) - LEAST_TUNE, "images in val/ to calibrate")
            return splits.split_held_out(self.images, self.validation, to_calibrate, seed)
        _check_enough(len(self.images), needed + LEAST_TUNE + 2 * len(self.classes), rate)
        self.promises.check(len(self.images) // 2, "images to calibrate, of the half to spare")
        order, most = self.options.folds, self.most_held_of_class
        return splits.hold_out(self.images, to_calibrate, order, seed, most)

    def cross_fitted_split(self) -> CrossFitSplit:
        held = self.images if self.validation is None else self.validation
        distinct, rate = len(splits.counted_rows(held)), self.options.false_alarm
        where = "" if self.validation is None else " in val/"
        where += " (near copies count once)" if distinct < len(held) else ""
        _check_enough(distinct, images_needed(rate), rate, where)
        self.promises.check(distinct, f"images{where}")
        return CrossFitSplit(self.images, self.validation)


def open_data(data: Data, options: TrainOptions, outliers: Data = None) -> TrainingData:
    started = time.monotonic()
    dataset, validation = open_known(data, options)
    _check_classes(dataset, options)
    needs_groups = options.folds == "group" or options.group_column
    if needs_groups and (dataset.groups is None or not any(dataset.groups)):
        raise DemurError(
            f"{'--group-column' if options.group_column else '--folds group'} needs groups: a "
            "column of a table, `groups` in an .npz, or with --folds group, subfolders inside the "
            "class folders."
        )
    if outliers is not None:
        outliers = every_image(outliers, DataOptions.of(options), "train")
    return TrainingData(dataset, validation, outliers, origin_of(data, dataset), started)


def open_known(
    data: Data, options: TrainOptions, classes: Sequence[str] = ()
) -> tuple[Dataset, Dataset | None]:
    """The training images, and any in val/. `classes` are those of a model trained on them."""
    found = resolve(data, DataOptions.of(options), () if options.one_class else classes)
    if options.one_class:
        dataset = _good_images(found.read("train"), options.folds == "group")
        if "val" not in found:
            return dataset, None
        return dataset, resolve(data, DataOptions.of(options), dataset.classes).labelled("val")
    try:
        dataset = found.labelled("train")
    except NoLabelsError as error:
        raise NoLabelsError(f"{error} {_IF_ALL_GOOD}") from error
    return dataset, found.labelled("val") if "val" in found else None


def _good_images(dataset: Dataset, folders_are_groups: bool) -> Dataset:
    if dataset.names_no_class:
        return dataset.as_one_class(_GOOD)
    labels = dataset.required_labels()
    present = [dataset.classes[label] for label in np.unique(labels)]
    if len(present) == 1:
        return dataset.as_one_class(present[0])
    if folders_are_groups:
        groups = np.array(dataset.classes, dtype=object)[labels]
        return replace(dataset, groups=groups).as_one_class(_GOOD)
    raise DemurError(
        f"--one-class takes good images alone, but {dataset.name} has the classes "
        f"{listing(present)}. Give the folder of the good ones. If all are good, and these are "
        "days or batches, add --folds group."
    )


def origin_of(data: Data, dataset: Dataset) -> str | None:
    """The DATA to record: a folder with train/ and val/ is recorded whole."""
    is_folder = isinstance(data, str | Path) and Path(data).is_dir()
    return str(Path(data).absolute()) if is_folder else dataset.origin


def decode_inputs(
    data: TrainingData, preprocess: Preprocess, options: TrainOptions, device: torch.device
) -> TrainingInputs:
    with distributed.first_on_each_machine_first():
        images, validation = _decode_known(data, preprocess)
        outliers = None if data.outliers is None else decode_all(data.outliers, preprocess)
    _check_classes(images.dataset, options)
    checks.refuse_copied_classes(images.dataset, images.keys)
    outliers = outliers and _without_known(outliers, images, validation)
    checks.warn_of_small_classes(images.dataset)
    kinds = "of one class" if options.one_class else f"in {len(images.dataset.classes)} classes"
    say(f"{len(images):,} images {kinds}.")
    return TrainingInputs(
        options, device, preprocess, images, validation, outliers, data.origin, data.started
    )


def _without_known(outliers: DecodedImages, *known: DecodedImages | None) -> DecodedImages:
    is_known = np.isin(outliers.keys, np.concatenate([one.keys for one in known if one]))
    if not is_known.any():
        return outliers
    found = (
        f"{is_known.sum():,} of the {len(outliers):,} outliers are known images too, such as "
        f"{outliers.dataset.path(int(is_known.argmax()))}"
    )
    if is_known.mean() > 0.5:
        raise DemurError(f"{found}. Move the things to refuse out of the data.")
    warn(f"{found}. They count as known.")
    return outliers.subset(np.flatnonzero(~is_known))


def _decode_known(
    data: TrainingData, preprocess: Preprocess
) -> tuple[DecodedImages, DecodedImages | None]:
    images = decode_all(data.images, preprocess)
    validation = None if data.validation is None else decode_all(data.validation, preprocess)
    if validation is not None:
        images = splits.without_overlap(images, validation)
    classes = [data.images.classes[label] for label in np.unique(images.labels)]
    if empty := [name for name in data.images.classes if name not in classes]:
        warn(f"Left out classes with no usable training image: {listing(empty)}.")
    if validation is not None:
        if absent := validation.dataset.classes_not_among(classes):
            warn(f"Left out classes that are in val/ but not in train/: {listing(absent)}.")
        validation = validation.among(classes)
    return images.among(classes), validation


def _check_enough(count: int, needed: int, false_alarm: float, where: str = "") -> None:
    if count < needed:
        raise DemurError(
            f"Too few images for a false-alarm rate of {false_alarm:g}: at least {needed} are "
            f"needed{where}, of which {images_needed(false_alarm)} set the threshold, and there "
            f"are {count}. Add images or raise --false-alarm."
        )


def _check_classes(dataset: Dataset, options: TrainOptions) -> None:
    present = [dataset.classes[label] for label in np.unique(dataset.required_labels())]
    if len(present) < 2 and not options.one_class:
        raise TooFewClassesError(
            f"Training needs at least two classes, but {dataset.name} has only one class "
            f"with images: {listing(present)}. Is this the folder that holds the class folders? "
            + _IF_ALL_GOOD
        )
