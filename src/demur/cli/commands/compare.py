"""`demur compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import (
    Device,
    Json,
    Known,
    Unknown,
    with_data_options,
)
from demur.cli.ending import finish, write_if_asked


@with_data_options
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A model file or an exported one.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The one to take its place.")],
    known: Known,
    unknown: Unknown = None,
    json_file: Json = None,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Is the new model better or worse than the old, and which answers changed?"""
    from demur.api.compare import compare as run
    from demur.api.load import load

    check_outputs(figures=json_file)
    models = load(old, device=device), load(new, device=device)
    figures = run(*models, known, unknown or [], **options)
    printing.comparison(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
