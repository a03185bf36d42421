"""The options of `train`, as the API, the command and a config file share them."""

import math
import numbers
import os
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError, unknown_name
from demur.base.files import PathLike
from demur.base.text import read_text

_CHOICES = {
    "folds": ("random", "ordered", "group"),
    "precision": ("auto", "float32", "bf16"),
    "head": ("linear", "scaled-cosine", "g-odin"),
    "optimiser": ("sgd", "muon", "adamw"),
    "resize": ("squash", "crop"),
    "augment": ("cutout", "mixup", "cutmix", "resizemix", "augmix", "puzzle-mix"),
    "puzzle_label": ("adaptive", "one-hot", "uniform", "ssim", "cosine"),
}
_RANGES = {
    "epochs": (1, 1e6),
    "minutes": (0.01, 1e6),
    "batch_size": (2, 1e6),
    "size": (8, 2048),
    "width": (0.01, 16),
    "learning_rate": (1e-12, math.inf),
    "weight_decay": (0, 1),
    "views": (1, 64),
    "puzzle": (0, 1),
    "puzzle_grid": (1, 2048),
    "seed": (0, 2**32 - 1),
}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class TrainOptions:
    """`None` leaves the choice to the recipe. docs/training.md describes each option."""

    recipe: str = "auto"
    backbone: str | None = None
    pretrained: bool | None = None
    width: float | None = None
    size: int | None = None
    resize: str | None = None
    head: str = "linear"

    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    optimiser: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    losses: tuple[str, ...] | None = None
    outliers: str | None = None

    crops: bool = True
    flips: bool = True
    turns: bool = True
    transforms: tuple[str, ...] | None = None
    augment: str | None = None
    puzzle: float | None = None
    puzzle_grid: int | None = None
    puzzle_label: str = "adaptive"
    similarity_backbone: str = "resnet34"

    score: str | None = None
    views: int | None = None
    false_alarm: float = 0.05
    folds: str = "random"

    device: str = "auto"
    precision: str = "auto"
    compile: bool = False
    seed: int = 0
    cache: bool = True
    data_root: str | None = None
    checkpoint: str | None = None
    resume: bool = False
    log: str | None = None
    tensorboard: str | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(TrainOptions).items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), hint))
        check_rate("false_alarm", self.false_alarm)
        if self.epochs is not None and self.minutes is not None:
            raise DemurError("Give epochs or minutes, not both: each sets the length of training.")

    @classmethod
    def gather(cls, given: Mapping[str, Any], config: PathLike | None = None) -> "TrainOptions":
        """The config file's options, overridden by those given. `None` counts as not given."""
        values = _named(read_config(Path(config))) if config is not None else {}
        overrides = {name: value for name, value in _named(given).items() if value is not None}
        if overrides.keys() & {"epochs", "minutes"}:
            values = {k: v for k, v in values.items() if k not in ("epochs", "minutes")}
        return cls(**{**values, **overrides})

    def as_dict(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}


def check_rate(name: str, value: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise DemurError(f"{name} must lie between 0 and 1 (0.05 means 5%), not {value!r}.")


def read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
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


def _checked(name: str, value: Any, hint: Any) -> Any:
    kind, *optional = typing.get_args(hint) or (hint,)
    if value is None and optional:
        return None
    if typing.get_origin(kind) is tuple:
        items = value.split(",") if isinstance(value, str) else value
        if not (isinstance(items, list | tuple) and items and all(type(i) is str for i in items)):
            raise DemurError(f"{name} must be a list of names, not {value!r}.")
        return tuple(item.strip() for item in items)
    if isinstance(value, os.PathLike) or (name == "device" and value is not None):
        value = str(value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise DemurError(f"{name} must be {_KIND_NAMES[kind]}, not {value!r}.")
    value = kind(value)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise unknown_name(name, value, _CHOICES[name])
    if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
        low, high = _RANGES[name]
        raise DemurError(f"{name} must lie between {low:g} and {high:g}, not {value:g}.")
    return value
