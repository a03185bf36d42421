"""`demur predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from demur.base.errors import look_up
from demur.base.files import check_writable
from demur.base.text import reading_as
from demur.cli import rows
from demur.cli.arguments import (
    Cache,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    Inputs,
    ModelOrExport,
    Precision,
    Report,
)
from demur.cli.ending import finish


def predict(
    model: ModelOrExport,
    inputs: Inputs,
    false_alarm: FalseAlarm = None,
    form: Annotated[str, typer.Option("--format", help="table, csv or jsonl.")] = "table",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also list the K likeliest classes.")
    ] = None,
    heat_maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw where each image is strange, here.")
    ] = None,
    report: Report = None,
    cache: Cache = False,
    device: Device = "auto",
    precision: Precision = None,
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Name each image's class, or answer unknown."""
    writer = look_up("format", form, rows.WRITERS)
    check_writable(report)
    from demur.api.load import load
    from demur.api.predict import Predicting

    loaded = load(model, device=device, precision=precision)
    run = Predicting(loaded, false_alarm, cache, heat_maps, report)
    with reading_as(encoding):
        predictions = run.rows(inputs, top, data_root, show_progress=not sys.stdout.isatty())
        unreadable = rows.write_all(predictions, writer(loaded.classes))
        run.finish()
    finish(unreadable)
