"""The options of `train`. The API, the command, its help and a config file all read this list."""

import math
import numbers
import os
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from demur.base.errors import DemurError, unknown_name
from demur.base.files import PathLike
from demur.base.text import read_text

# What an option bears on. A resumed run may change all but the first three.
Scope = Literal["model", "schedule", "method", "scoring", "machine", "output"]
PRECISIONS = ("auto", "float32", "bf16", "int8")
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _option(
    scope: Scope,
    about: str,
    default: Any = None,
    among: tuple[str, ...] = (),
    within: tuple[float, float] | None = None,
) -> Any:
    about = f"{about} One of: {', '.join(among)}." if among else about
    return field(
        default=default, metadata={"scope": scope, "about": about, "among": among, "within": within}
    )


@dataclass(frozen=True)
class TrainOptions:
    """`None` leaves the choice to the recipe."""

    recipe: str = _option(
        "model",
        "auto, fast, best, frozen, fine-tune, scratch, scratch-pair, or a paper's: plain, "
        "puzzle-shuffle, consistency, consistency-rotation, self-supervised, csi, logit-norm.",
        "auto",
    )
    backbone: str | None = _option(
        "model",
        "shallow, resnet18-cifar, resnet34-cifar, wrn-28-10, densenet-bc-100, dinov2-small, "
        "dinov2-with-registers-base, siglip2-base, a timm name, or a folder of weights. Several "
        "pretrained ones, joined by commas, are frozen side by side.",
    )
    pretrained: bool | None = _option("model", "Whether a timm backbone starts from its weights.")
    width: float | None = _option(
        "schedule", "Multiplies the channels of a built-in backbone.", within=(0.01, 16)
    )
    size: int | None = _option("model", "The side that images are resized to.", within=(8, 2048))
    resize: str | None = _option(
        "model", "Keep the whole image, or its proportions.", among=("squash", "crop")
    )
    region: tuple[int, ...] | None = _option(
        "model", "X,Y,WIDTH,HEIGHT: judge only this part of each image; pixels from the top left."
    )
    head: str = _option(
        "method", "The class head.", "linear", among=("linear", "scaled-cosine", "g-odin")
    )

    epochs: int | None = _option("schedule", "Passes over the data.", within=(1, 1e6))
    minutes: float | None = _option(
        "model", "Fit the network and the schedule to this time.", within=(0.01, 1e6)
    )
    speed: float | None = _option(
        "scoring",
        "Images a second that the model must answer on this machine. It takes the pretrained "
        "backbone and size that catch the most at that speed.",
        within=(0.01, 1e7),
    )
    batch_size: int | None = _option(
        "schedule", "Images in a step, over all processes.", within=(2, 1e6)
    )
    optimiser: str | None = _option(
        "schedule", "In place of the recipe's.", among=("sgd", "muon", "adamw")
    )
    learning_rate: float | None = _option("schedule", "The peak rate.", within=(1e-12, math.inf))
    weight_decay: float | None = _option("schedule", "For all weights but Muon's.", within=(0, 1))
    losses: tuple[str, ...] | None = _option(
        "method", "Loss terms instead of the recipe's, such as cross-entropy,consistency:0.5."
    )
    outliers: str | None = _option("model", "DATA of other things, to be refused.")

    wear: bool = _option(
        "scoring",
        "Forgive blur, dim light, noise, compression and small shifts, on a frozen backbone; turn "
        "off where they are the defect.",
        True,
    )
    crops: bool = _option("model", "Random crops.", True)
    flips: bool | None = _option("model", "Mirror images. [where the data shows that it is safe]")
    turns: bool | None = _option("model", "Rotate by 90 degrees. [where the data shows it is safe]")
    transforms: tuple[str, ...] | None = _option(
        "method", "What the rotation head tells apart, if not rot90,rot180,rot270."
    )
    augment: str | None = _option(
        "method",
        "A further augmentation.",
        among=("cutout", "mixup", "cutmix", "resizemix", "augmix", "puzzle-mix"),
    )
    puzzle: float | None = _option(
        "method", "The chance of PuzzleShuffle for each image.", within=(0, 1)
    )
    puzzle_grid: int | None = _option("method", "A fixed number of tiles a side.", within=(1, 2048))
    puzzle_label: str = _option(
        "model",
        "A shuffled image's label.",
        "adaptive",
        among=("adaptive", "one-hot", "uniform", "ssim", "cosine"),
    )
    similarity_backbone: str = _option("model", "The network of the cosine label.", "resnet34")
    similarity_size: int | None = _option(
        "model",
        "The side at which that network sees the images, if not its own.",
        within=(32, 2048),
    )

    score: str | None = _option("scoring", "What decides unknown; docs/scores.md lists them.")
    views: int | None = _option(
        "scoring", "Test-time views of the scores that average several.", within=(1, 64)
    )
    false_alarm: float = _option(
        "scoring", "The share of known images that may be called unknown.", 0.05
    )
    max_error: float | None = _option(
        "scoring", "The share of answers on known images that may be wrong; the rest are unsure."
    )
    coverage: float | None = _option(
        "scoring", "Give each image a set of labels that holds the true one this often."
    )
    one_class: bool = _option("scoring", "Learn from good images alone; flag all else.", False)
    heat_maps: bool = _option("scoring", "Also learn to show where an image is unusual.", False)
    pictures: bool = _option(
        "scoring", "Keep small pictures and the paths of training images in the model file.", False
    )
    folds: str = _option(
        "model", "How images are held out.", "random", among=("random", "ordered", "group")
    )
    near_copies: bool = _option(
        "model", "Find near copies, and keep them on one side of every split.", True
    )

    device: str = _option("machine", "auto, cpu, cuda or cuda:N.", "auto")
    precision: str = _option("machine", "Of training.", "auto", among=PRECISIONS)
    compile: bool = _option("machine", "Fuse the step with torch.compile.", False)
    capture: bool = _option("machine", "On a GPU, replay the step as a CUDA graph.", True)
    seed: int = _option(
        "model", "Seeds the split, the weights and the augmentation.", 0, within=(0, 2**32 - 1)
    )
    cache: bool = _option("output", "Keep a frozen backbone's features for the next run.", True)
    checkpoint: str | None = _option("output", "The checkpoint's path, if not MODEL.checkpoint.")
    resume: bool = _option("output", "Continue from the checkpoint.", False)
    log: str | None = _option("output", "A JSONL file of each epoch's metrics.")
    tensorboard: str | None = _option("output", "A folder for TensorBoard events.")
    quiet: bool = _option("output", "No notes or progress.", False)

    layout: str | None = _option(
        "machine",
        "How a DATA folder is laid out: table, coco, voc, yolo, splits, class-splits, batches or "
        "classes; or both levels, as in splits/table. [the first that fits]",
    )
    path_column: str | None = _option("machine", "The column of a table that names the images.")
    label_column: str | None = _option("machine", "The column that holds the classes.")
    group_column: str | None = _option(
        "machine",
        "The column whose rows stay on one side of every split, such as a patient or a day; "
        '"" for none.',
    )
    split_column: str | None = _option(
        "machine", 'The column that says train, val or test; "" for none.'
    )
    unlabelled: str | None = _option(
        "machine",
        'Labels or folder names that mean "no label", joined by commas; "" for none. '
        "[NA, no_label, unlabelled and the like]",
    )
    every: int = _option("machine", "Of a video, take every Nth frame.", 1, within=(1, 1e9))
    box_format: str | None = _option(
        "machine",
        "What a table's four numbers for a box are: two corners; the top left corner and the "
        "size; or the centre and the size. none ignores all boxes, and takes whole images.",
        among=("xyxy", "xywh", "cxcywh", "none"),
    )
    encoding: str | None = _option(
        "machine", "Of tables, configs and names in a zip that are not Unicode, such as cp1252."
    )
    data_root: str | None = _option("machine", "Where benchmark sets lie, if not in $DEMUR_DATA.")

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, _checked(option, getattr(self, option.name)))
        check_rate("false_alarm", self.false_alarm)
        for name in ("max_error", "coverage"):
            if getattr(self, name) is not None:
                check_rate(name, getattr(self, name))
        if self.one_class and (given := self.flags_given("max_error", "coverage", "outliers")):
            raise DemurError(f"{given[0]} is for models of several classes, not for --one-class.")
        if self.speed and (given := self.flags_given("minutes", "score")):
            raise DemurError(
                f"--speed chooses the backbone and size for the default score, so it cannot go "
                f"with {given[0]}. Set the speed with --backbone and --size."
            )
        if self.epochs is not None and self.minutes is not None:
            raise DemurError("Give epochs or minutes, not both: each sets the length of training.")

    @classmethod
    def gather(cls, given: Mapping[str, Any], config: PathLike | None = None) -> "TrainOptions":
        """The config file's options, overridden by those given. `None` counts as not given."""
        values = {} if config is None else _named(read_config(Path(config), given.get("encoding")))
        overrides = {name: value for name, value in _named(given).items() if value is not None}
        if overrides.keys() & {"epochs", "minutes"}:
            values = {k: v for k, v in values.items() if k not in ("epochs", "minutes")}
        return cls(**{**values, **overrides})

    def as_dict(self, without: tuple[Scope, ...] = ()) -> dict[str, Any]:
        left_out = names_in(*without)
        kept = {name: value for name, value in asdict(self).items() if name not in left_out}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in kept.items()}

    def flags_given(self, *names: str) -> list[str]:
        """Those of these options that differ from their defaults, as the command spells them."""
        given = [name for name in names if getattr(self, name) != getattr(TrainOptions, name)]
        return [f"--{name.replace('_', '-')}" for name in given]


def names_in(*scopes: Scope) -> list[str]:
    return [option.name for option in fields(TrainOptions) if option.metadata["scope"] in scopes]


def kind_of(option: Field[Any]) -> Any:
    """Its type, without the None."""
    return (typing.get_args(option.type) or (option.type,))[0]


def describe(option: Field[Any]) -> str:
    default = ("yes" if option.default else "no") if option.type is bool else option.default
    return option.metadata["about"] + ("" if default is None else f" [{default}]")


def check_rate(name: str, value: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise DemurError(f"{name} must lie between 0 and 1 (0.05 means 5%), not {value!r}.")


def read_config(path: Path, encoding: str | None = None) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, encoding))
    except tomllib.TOMLDecodeError as error:
        raise DemurError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, a Windows path "
            "single quotes, and a decimal a point."
        ) from error


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`NAME=VALUE` pairs from a command line, each value read as TOML or else as text."""
    values = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise DemurError(f"Expected NAME=VALUE, not '{assignment}'.")
        try:
            values[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[name] = text
    return _named(values)


def _named(values: Mapping[str, Any]) -> dict[str, Any]:
    known = [field.name for field in fields(TrainOptions)]
    named: dict[str, Any] = {}
    for spelling, value in values.items():
        name = spelling.strip().lower().replace("-", "_")
        if isinstance(value, dict) and name not in known:
            raise DemurError(f"Options stand at the top of the file, not under [{spelling}].")
        if name not in known:
            raise unknown_name("option", spelling, known)
        if name in named:
            raise DemurError(f"The option {name} is given twice.")
        named[name] = value
    return named


def _region(value: Any) -> tuple[int, ...]:
    with suppress(TypeError, ValueError, OverflowError):
        parts = value.split(",") if isinstance(value, str) else value
        x, y, width, height = given = list(map(float, parts))
        if all(number == int(number) for number in given) and min(x, y, width - 1, height - 1) >= 0:
            return tuple(map(int, given))
    raise DemurError(
        "--region takes X,Y,WIDTH,HEIGHT in whole pixels, counted from the top left corner, such "
        f"as 100,40,320,240; not {value!r}."
    )


def _checked(option: Field[Any], value: Any) -> Any:
    name, kind = option.name, kind_of(option)
    if value is None and option.default is None:
        return None
    if name == "region":
        return _region(value)
    if typing.get_origin(kind) is tuple:
        items = value.split(",") if isinstance(value, str) else value
        if not (isinstance(items, list | tuple) and items and all(type(i) is str for i in items)):
            raise DemurError(f"{name} must be a list of names, not {value!r}.")
        return tuple(item.strip() for item in items)
    if getattr(value, "shape", None) == ():  # NumPy's or torch's scalar
        value = value.item()
    if isinstance(value, os.PathLike) or (name == "device" and value is not None):
        value = str(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise DemurError(f"{name} must be {_KIND_NAMES[kind]}, not {value!r}.")
    value, among, within = kind(value), option.metadata["among"], option.metadata["within"]
    if among and value not in among:
        raise unknown_name(name, value, among)
    if within and not within[0] <= value <= within[1]:
        raise DemurError(f"{name} must lie between {within[0]:g} and {within[1]:g}, not {value:g}.")
    return value
