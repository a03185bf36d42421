"""`demur review`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.base.files import check_writable
from demur.cli import printing
from demur.cli.arguments import (
    Cache,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    Inputs,
    Json,
    ModelArgument,
    Precision,
    Report,
)
from demur.cli.ending import finish, write_if_asked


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
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Has anything changed in these images, and which new kinds do they hold?"""
    from demur.api.review import review as run
    from demur.model.model import load

    check_writable(json_file)
    figures = run(
        load(model, device=device, precision=precision),
        inputs,
        sort=sort,
        report=report,
        false_alarm=false_alarm,
        cache=cache,
        data_root=data_root,
        encoding=encoding,
    )
    printing.review(figures, sort)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
