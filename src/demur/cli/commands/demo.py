"""`demur demo`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.cli import printing, summary


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")] = Path("demur-demo"),
) -> None:
    """The whole job on built-in digits, offline."""
    from demur.api.demo import demo as run

    model, figures = run(output)
    summary.show(model.info())
    printing.evaluation(figures)
    printing.demo_next_steps(output)
