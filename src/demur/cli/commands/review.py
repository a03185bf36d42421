"""`demur review`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import (
    Cache,
    Device,
    FalseAlarm,
    Inputs,
    Json,
    ModelArgument,
    Precision,
    Report,
    with_data_options,
)
from demur.cli.ending import finish, write_if_asked


@with_data_options
def review(
    model: ModelArgument,
    inputs: Inputs,
    sort: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Copy the images here, a folder a class or new group."),
    ] = None,
    json_file: Json = None,
    report: Report = None,
    false_alarm: FalseAlarm = None,
    cache: Cache = False,
    device: Device = "auto",
    precision: Precision = None,
    **options: Any,
) -> None:
    """Has anything changed in these images, and which new kinds do they hold?"""
    from demur.api.review import review as run
    from demur.model.model import load

    check_outputs(figures=json_file, report=report, folder=sort)
    figures = run(
        load(model, device=device, precision=precision),
        inputs,
        sort=sort,
        report=report,
        false_alarm=false_alarm,
        cache=cache,
        model_file=model,
        **options,
    )
    printing.review(figures, sort)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
