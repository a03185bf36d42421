"""The commands that write a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.errors import DemurError
from demur.base.files import check_writable
from demur.cli import printing, summary
from demur.cli.arguments import (
    Config,
    DataArgument,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    ModelArgument,
    Report,
    with_training_options,
)
from demur.cli.ending import finish


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")] = Path("demur-demo"),
) -> None:
    """The whole job on built-in digits, offline."""
    from demur.api.demo import demo as run

    model, figures = run(output)
    summary.show(model.info())
    printing.evaluation(figures)
    printing.demo_next_steps(output)


@with_training_options
def train(
    data: DataArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    config: Config = None,
    report: Report = None,
    **options: Any,
) -> None:
    """Train a model on labelled images."""
    from demur.api.train import train as run
    from demur.base.messages import is_first_process

    info = run(data, output, config=config, report=report, **options).info()
    if is_first_process():
        summary.show(info)
        printing.line(f"Saved {output}")
    finish(info["images"]["skipped"])


def calibrate(
    model: ModelArgument,
    data: DataArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    false_alarm: FalseAlarm = None,
    per_class: Annotated[
        bool, typer.Option(help="A threshold for each predicted (not true) class.")
    ] = False,
    confidence: Annotated[
        float | None, typer.Option(help="Make the rate hold with this probability, e.g. 0.95.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The share of answers that may be wrong. [the model's]")
    ] = None,
    coverage: Annotated[
        float | None, typer.Option(help="How often a label set holds the truth. [the model's]")
    ] = None,
    device: Device = "auto",
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Set a new threshold and temperature from known images, without training.

    Images without labels set the threshold alone.
    """
    from demur.api.calibrate import calibrate as run
    from demur.model.model import load

    check_writable(output)
    calibrated = run(
        load(model, device=device),
        data,
        false_alarm=false_alarm,
        per_class=per_class,
        confidence=confidence,
        max_error=max_error,
        coverage=coverage,
        data_root=data_root,
        encoding=encoding,
    )
    calibrated.save(output)
    summary.show(info := calibrated.info())
    printing.line(f"Saved {output}")
    finish(info["calibrated_on"]["skipped"])


def export(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    check_on: Annotated[
        str | None,
        typer.Option(
            help="Check on up to 1,000 images of this DATA. "
            "[8 synthetic; with --int8, the training data]"
        ),
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the backbone to 8 bits.")] = False,
) -> None:
    """Write one ONNX file that holds the score and the threshold too."""
    from demur.model.model import load

    if output.resolve() == model.resolve():
        raise DemurError("The ONNX file would replace the model. Give another --output.")
    printing.export_check(output, load(model, device="cpu").export(output, check_on, int8))
