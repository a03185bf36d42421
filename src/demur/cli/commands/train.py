"""`demur train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.cli import printing, summary
from demur.cli.arguments import (
    Config,
    DataArgument,
    Report,
    with_training_options,
)
from demur.cli.ending import finish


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
