"""`demur predict`."""

import sys
from pathlib import Path
from typing import Annotated, Unpack

import typer

from demur.base.errors import look_up
from demur.base.keywords import DataKwargs
from demur.base.outputs import check_outputs
from demur.cli import rows
from demur.cli.arguments import (
    Cache,
    Device,
    FalseAlarm,
    Inputs,
    ModelOrExport,
    Precision,
    Report,
    with_data_options,
)
from demur.cli.ending import finish


@with_data_options
def predict(
    model: ModelOrExport,
    inputs: Inputs,
    false_alarm: FalseAlarm = None,
    form: Annotated[str, typer.Option("--format", help="table, csv or jsonl.")] = "table",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also list the K likeliest classes.")
    ] = None,
    heat_maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw what is unusual in each image, here.")
    ] = None,
    report: Report = None,
    cache: Cache = False,
    device: Device = "auto",
    precision: Precision = None,
    **options: Unpack[DataKwargs],
) -> None:
    """Name each image's class, or answer unknown."""
    writer = look_up("format", form, rows.WRITERS)
    check_outputs(report=report, folder=heat_maps)
    from demur.api.load import load
    from demur.api.predict import Predicting

    loaded = load(model, device=device, precision=precision)
    run = Predicting(loaded, false_alarm, cache, heat_maps, report)
    predictions = run.rows(inputs, top, options, show_progress=not sys.stdout.isatty())
    unreadable = rows.write_all(predictions, writer(loaded.classes, run.parts))
    run.finish()
    finish(unreadable)
