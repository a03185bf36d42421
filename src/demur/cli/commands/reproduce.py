"""`demur reproduce`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.errors import DemurError
from demur.base.options import parse_assignments
from demur.base.outputs import check_outputs
from demur.cli import printing
from demur.cli.arguments import (
    DataRoot,
    Device,
    Json,
)
from demur.cli.ending import write_if_asked


def reproduce(
    experiment: Annotated[
        str | None, typer.Argument(help="A name, or a TOML file of yours. Without it: the list.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="ROLE=DATA", help="Use this DATA for that role.")
    ] = None,
    data_root: DataRoot = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Where runs and results are kept.")
    ] = Path("demur-runs"),
    epochs: Annotated[int | None, typer.Option(min=1, help="Instead of the paper's.")] = None,
    scale: Annotated[str, typer.Option(help="paper, or small for a laptop.")] = "paper",
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each cell.")] = 3,
    limit: Annotated[int | None, typer.Option(min=1, help="Images of each set at most.")] = None,
    backbone: Annotated[str | None, typer.Option(help="Instead of the paper's.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Override a training option everywhere."),
    ] = None,
    device: Device = "auto",
    json_file: Json = None,
    first_seed: Annotated[int, typer.Option(min=0, help="Of each cell's first run.")] = 0,
    without: Annotated[
        list[str] | None, typer.Option(metavar="RECIPE", help="Leave this recipe's cells empty.")
    ] = None,
) -> None:
    """Rerun a table or figure of either paper, beside the paper's figures."""
    from demur.research import catalogue

    if experiment is None:
        printing.table(["Experiment", "What"], [[e.name, e.title] for e in catalogue.shipped()])
        return
    from demur.research.reproduce import reproduce as run

    check_outputs(figures=json_file, folder=output)
    bindings = {}
    for binding in data or []:
        role, equals, bound = binding.partition("=")
        if not equals:
            raise DemurError(f"--data takes ROLE=DATA, not '{binding}'.")
        bindings[role] = bound
    overrides: dict[str, Any] = {"epochs": epochs, "backbone": backbone, "device": device}
    overrides |= parse_assignments(settings or [])
    result = run(
        experiment,
        output,
        data=bindings,
        data_root=data_root,
        seeds=seeds,
        limit=limit,
        scale=scale,
        first_seed=first_seed,
        without=without or (),
        **overrides,
    )
    printing.lines(result["markdown"])
    write_if_asked(json_file, result)
