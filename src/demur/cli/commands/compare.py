"""`demur compare`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.base.files import check_writable
from demur.cli import printing
from demur.cli.arguments import (
    DataRoot,
    Device,
    Encoding,
    Json,
    Known,
    Unknown,
)
from demur.cli.ending import finish, write_if_asked


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A model file or an exported one.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The one to take its place.")],
    known: Known,
    unknown: Unknown = None,
    json_file: Json = None,
    device: Device = "auto",
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Is the new model better or worse than the old, and which answers changed?"""
    from demur.api.compare import compare as run
    from demur.api.load import load

    check_writable(json_file)
    models = load(old, device=device), load(new, device=device)
    figures = run(*models, known, unknown or [], data_root=data_root, encoding=encoding)
    printing.comparison(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))
