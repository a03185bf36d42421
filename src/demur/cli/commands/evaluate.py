"""`demur evaluate`."""

from typing import Annotated, Any

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import (
    Device,
    FalseAlarm,
    Json,
    Known,
    ModelArgument,
    Precision,
    Report,
    Unknown,
    with_data_options,
)
from demur.cli.ending import finish, write_if_asked


@with_data_options
def evaluate(
    model: ModelArgument,
    known: Known,
    unknown: Unknown = None,
    score: Annotated[
        list[str] | None, typer.Option(help="Another score to measure too, or all.")
    ] = None,
    fit: Annotated[
        str | None, typer.Option(help="DATA to fit other scores on. [the training data]")
    ] = None,
    false_alarm: FalseAlarm = None,
    json_file: Json = None,
    report: Report = None,
    device: Device = "auto",
    precision: Precision = None,
    **options: Any,
) -> None:
    """Measure accuracy, calibration and detection."""
    from demur.api.evaluate import evaluate as run
    from demur.model.model import load

    check_outputs(figures=json_file, report=report)
    figures = run(
        load(model, device=device, precision=precision),
        known,
        unknown or [],
        score=score,
        fit=fit,
        false_alarm=false_alarm,
        report=report,
        **options,
    )
    printing.evaluation(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
