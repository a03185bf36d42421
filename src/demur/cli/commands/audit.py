"""`demur audit`."""

from typing import Annotated, Any

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import (
    Config,
    DataArgument,
    Json,
    Report,
    with_training_options,
)
from demur.cli.ending import finish, write_if_asked


@with_training_options
def audit(
    data: DataArgument,
    most_classes: Annotated[
        int | None, typer.Option(help="How many classes to leave out. [20 frozen, else 3]")
    ] = None,
    json_file: Json = None,
    report: Report = None,
    config: Config = None,
    **options: Any,
) -> None:
    """Would it catch a kind it has never seen? Leaves classes out, or plants flaws."""
    from demur.api.audit import audit as run

    check_outputs(figures=json_file, report=report, inputs=[config])
    figures = run(data, most_classes=most_classes, report=report, config=config, **options)
    printing.audit(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
