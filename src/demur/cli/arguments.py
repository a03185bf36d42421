"""Arguments that several commands share."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.options import TrainOptions, describe, kind_of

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
Encoding = Annotated[str | None, typer.Option(help="Of tables, such as cp1251, if not detected.")]
FalseAlarm = Annotated[
    float | None, typer.Option(help="The share of known images to call unknown. [the model's]")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the figures as JSON.")]
Precision = Annotated[
    str | None,
    typer.Option(help="float32, int8, bf16 or auto. [int8 where it is faster, else float32]"),
]
Report = Annotated[Path | None, typer.Option(help="Also write a self-contained HTML report.")]


def with_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**options` one flag for each field of TrainOptions."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for field in fields(TrainOptions):
        kind: Any = str if typing.get_origin(kind_of(field)) is tuple else kind_of(field)
        option = typer.Option(help=describe(field), show_default=False)
        parameters.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, option],
            )
        )

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        command(**given)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
