"""`demur export`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.cli import printing
from demur.cli.arguments import (
    ModelArgument,
)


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
    """Write an ONNX file for any runtime, and beside it its classes and check images."""
    from demur.model.model import load

    printing.export_check(output, load(model, device="cpu").export(output, check_on, int8))
