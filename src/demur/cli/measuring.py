"""The commands that say how good a model or a method is."""

from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.errors import DemurError
from demur.base.files import check_writable
from demur.base.options import parse_assignments
from demur.cli import printing
from demur.cli.arguments import (
    Config,
    DataArgument,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    Json,
    Known,
    ModelArgument,
    Precision,
    Report,
    Unknown,
    with_training_options,
)
from demur.cli.ending import finish, write_if_asked


def evaluate(
    model: ModelArgument,
    known: Known,
    unknown: Unknown = None,
    score: Annotated[
        list[str] | None, typer.Option(help="Another score to measure too, or all.")
    ] = None,
    fit: Annotated[
        str | None, typer.Option(help="DATA to fit other scores on. [the training data]")
    ] = None,
    false_alarm: FalseAlarm = None,
    json_file: Json = None,
    report: Report = None,
    device: Device = "auto",
    precision: Precision = None,
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Measure accuracy, calibration and detection."""
    from demur.api.evaluate import evaluate as run
    from demur.model.model import load

    check_writable(json_file)
    figures = run(
        load(model, device=device, precision=precision),
        known,
        unknown or [],
        score=score,
        fit=fit,
        false_alarm=false_alarm,
        report=report,
        data_root=data_root,
        encoding=encoding,
    )
    printing.evaluation(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))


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
    """Would it catch a kind it has never seen? Leaves each class out in turn."""
    from demur.api.audit import audit as run

    check_writable(json_file)
    figures = run(data, most_classes=most_classes, report=report, config=config, **options)
    printing.audit(figures)
    write_if_asked(json_file, figures)
    finish(len(figures["skipped"]))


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

    check_writable(json_file)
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
