"""Arguments that several commands share."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.keywords import DataKwargs, TrainKwargs
from demur.base.options import TrainOptions, describe, kind_of

Command = Callable[..., None]
DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A folder of class folders, a CSV, an .npz, or a name like cifar10."
    ),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A .demur file.")]
ModelOrExport = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .demur file, or an exported .onnx file.")
]
Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Image files or DATA.")]
Cache = Annotated[
    bool, typer.Option(help="Keep a frozen backbone's features on disk, and reuse them.")
]
Known = Annotated[str, typer.Option(help="Labelled DATA of the model's classes.")]
Unknown = Annotated[
    list[str] | None, typer.Option(help="DATA of other things; give it once for each set.")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of these options; flags win.")]
DataRoot = Annotated[str | None, typer.Option(help="Where benchmark sets lie. [$DEMUR_DATA]")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
FalseAlarm = Annotated[
    float | None, typer.Option(help="The share of known images to call unknown. [the model's]")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the figures as JSON.")]
Precision = Annotated[
    str | None,
    typer.Option(help="float32, int8, bf16 or auto. [int8 where it is faster, else float32]"),
]
Report = Annotated[Path | None, typer.Option(help="Also write a self-contained HTML report.")]


def with_flags_for(keywords: type) -> Callable[[Command], Command]:
    """Give a command that takes `**options` one flag for each key of a TypedDict of options."""

    def add_flags(command: Command) -> Command:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        parameters += [
            _flag(field) for field in fields(TrainOptions) if field.name in keywords.__annotations__
        ]

        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            absent = {name for name in keywords.__annotations__ if values[name] is None}
            command(**{name: value for name, value in values.items() if name not in absent})

        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {one.name: one.annotation for one in parameters}
        return with_flags

    return add_flags


def _flag(field: Field[Any]) -> inspect.Parameter:
    kind: Any = str if typing.get_origin(kind_of(field)) is tuple else kind_of(field)
    option = typer.Option(help=describe(field), show_default=False)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


with_training_options = with_flags_for(TrainKwargs)
with_data_options = with_flags_for(DataKwargs)
