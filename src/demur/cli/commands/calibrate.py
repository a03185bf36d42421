"""`demur calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing, summary
from demur.cli.arguments import (
    DataArgument,
    Device,
    FalseAlarm,
    ModelArgument,
    with_data_options,
)
from demur.cli.ending import finish


@with_data_options
def calibrate(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    false_alarm: FalseAlarm = None,
    per_class: Annotated[
        bool | None,
        typer.Option(help="A threshold for each predicted (not true) class. [the model's]"),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(help="Make the rate hold with this probability; 0: on average. [the model's]"),
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The share of answers that may be wrong. [the model's]")
    ] = None,
    coverage: Annotated[
        float | None, typer.Option(help="How often a label set holds the truth. [the model's]")
    ] = None,
    accept_accuracy: Annotated[
        bool, typer.Option("--accept-accuracy", help="Go on even if accuracy has collapsed.")
    ] = False,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Set a new threshold and temperature from known images, without training.

    Images without labels set the threshold alone.
    """
    from demur.api.calibrate import calibrate as run
    from demur.model.model import load

    check_outputs(model=output, inputs=[model])
    calibrated = run(
        load(model, device=device),
        data,
        false_alarm=false_alarm,
        per_class=per_class,
        confidence=confidence,
        max_error=max_error,
        coverage=coverage,
        accept_accuracy=accept_accuracy,
        **options,
    )
    calibrated.save(output)
    summary.show(info := calibrated.info())
    printing.line(f"Saved {output}")
    finish(info["calibrated_on"]["skipped"])
