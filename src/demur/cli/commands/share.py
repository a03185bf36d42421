"""`demur share`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import ModelArgument


def share(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The copy to write.")],
) -> None:
    """Write a copy without pictures, file names or folder names."""
    from demur.api.share import share as run

    check_outputs(model=output, inputs=[model])
    run(model).save(output)
    printing.line(f"Saved {output}")
