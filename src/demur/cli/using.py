"""The commands that put a model to work."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from demur.base.errors import look_up, require
from demur.base.files import check_writable
from demur.base.text import reading_as
from demur.cli import printing, rows, summary
from demur.cli.arguments import (
    Cache,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    Inputs,
    Json,
    ModelArgument,
    ModelOrExport,
    Precision,
    Report,
)
from demur.cli.ending import finish, write_if_asked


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


def serve(
    model: ModelOrExport,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port.")] = 8000,
    max_megabytes: Annotated[float, typer.Option(min=0, help="Of one request.")] = 128,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Of one image.")] = 300,
    max_queue: Annotated[int, typer.Option(min=1, help="Images that may wait.")] = 256,
    upload_seconds: Annotated[float, typer.Option(min=0.1, help="That an upload may stall.")] = 10,
    device: Device = "auto",
    precision: Precision = None,
) -> None:
    """Serve POST /predict, GET /health, GET /metrics and a drag-and-drop page."""
    for module in ("fastapi", "python_multipart", "uvicorn"):
        require(module, "serve")
    from demur.api.load import load
    from demur.server.limits import Limits
    from demur.server.run import run

    limits = Limits(int(max_megabytes * 1e6), int(max_megapixels * 1e6), max_queue, upload_seconds)
    run(load(model, device=device, precision=precision), host, port, limits)


def info(model: ModelOrExport, json_file: Json = None) -> None:
    """What a model is, and how it was made."""
    from demur.api.load import info_of

    described = info_of(model)
    summary.show(described)
    write_if_asked(json_file, described)
