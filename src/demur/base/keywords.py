"""TrainOptions as keywords that editors, type checkers and `help` can see."""

import inspect
import textwrap
import typing
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, cast

from demur.base.errors import unknown_name
from demur.base.files import PathLike
from demur.base.options import TrainOptions, describe

if TYPE_CHECKING:
    import torch

Verb = TypeVar("Verb", bound=Callable[..., Any])


class DataKwargs(TypedDict, total=False):
    """How to read DATA. Every verb that takes DATA takes these."""

    layout: str | None
    path_column: str | None
    label_column: str | None
    group_column: str | None
    split_column: str | None
    unlabelled: str | None
    every: int
    box_format: str | None
    encoding: str | None
    data_root: Any  # a path


class RunKwargs(TypedDict, total=False):
    """The options that `reproduce` can override in every run."""

    recipe: str | None
    backbone: PathLike | None
    pretrained: bool | None
    width: float | None
    size: int | None
    resize: str | None
    head: str | None
    epochs: int | None
    minutes: float | None
    batch_size: int | None
    optimiser: str | None
    learning_rate: float | None
    weight_decay: float | None
    losses: Sequence[str] | None
    wear: bool | None
    crops: bool | None
    flips: bool | None
    turns: bool | None
    transforms: Sequence[str] | None
    augment: str | None
    puzzle: float | None
    puzzle_grid: int | None
    puzzle_label: str | None
    similarity_backbone: PathLike | None
    similarity_size: int | None
    views: int | None
    false_alarm: float | None
    folds: str | None
    near_copies: bool | None
    device: "str | torch.device | None"
    precision: str | None
    compile: bool | None
    capture: bool | None
    cache: bool | None
    log: PathLike | None
    tensorboard: PathLike | None
    quiet: bool | None


class TrainKwargs(RunKwargs, DataKwargs, total=False):
    """The options of `train` and `audit`. None is the same as leaving one out."""

    region: Sequence[int] | str | None
    outliers: Any
    speed: float | None
    score: str | None
    max_error: float | None
    coverage: float | None
    one_class: bool | None
    heat_maps: bool | None
    pictures: bool | None
    seed: int | None
    checkpoint: PathLike | None
    resume: bool | None


def data_keywords(given: DataKwargs) -> DataKwargs:
    """Checked as `train` checks them."""
    for name in given.keys() - DataKwargs.__annotations__.keys():
        raise unknown_name("option", name, DataKwargs.__annotations__)
    checked = TrainOptions.gather(given)
    return cast(DataKwargs, {name: getattr(checked, name) for name in given})


def listing_options(verb: Verb) -> Verb:
    """Spell a verb's `**options` out in its signature and its docstring."""
    signature = inspect.signature(verb)
    *parameters, rest = signature.parameters.values()
    taken = typing.get_args(rest.annotation)[0].__annotations__
    lines = [inspect.getdoc(verb) or "", "", "Options:"]
    for option in fields(TrainOptions):
        if option.name in taken:
            keyword = inspect.Parameter(option.name, rest.KEYWORD_ONLY, annotation=option.type)
            parameters.append(keyword.replace(default=option.default))
            entry = f"    {option.name}: {describe(option)}"
            lines.append(textwrap.fill(entry, 96, subsequent_indent=" " * 8))
    verb.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    verb.__doc__ = "\n".join(lines)
    return verb
