"""The `demur` command."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.allocator import keep_freed_memory
from demur.base.errors import DemurError, look_up, require
from demur.base.files import check_writable, write_json
from demur.base.options import parse_assignments
from demur.base.scratch import unwinding_on_sigterm
from demur.base.text import printable, reading_as
from demur.base.version import VERSION
from demur.cli import printing, rows
from demur.cli.arguments import (
    Config,
    DataArgument,
    DataRoot,
    Device,
    Encoding,
    FalseAlarm,
    Json,
    ModelArgument,
    Precision,
    Report,
    with_training_options,
)

SOME_UNREADABLE, WRONG_CALL, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help='Labelled images in, a classifier that can answer "unknown" out.',
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"demur {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[Path] | None, typer.Option(help="A Python file of yours to run first, to add methods.")
    ] = None,
) -> None:
    for path in plugin or []:
        import runpy

        if not path.is_file():
            raise DemurError(f"There is no plugin file {path}.")
        runpy.run_path(str(path))


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")] = Path("demur-demo"),
) -> None:
    """The whole job on built-in digits, offline."""
    from demur.api.demo import demo as run

    model, figures = run(output)
    printing.model_summary(model.info())
    printing.evaluation(figures)
    printing.demo_next_steps(output)


@app.command()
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

    keep_freed_memory()
    info = run(data, output, config=config, report=report, **options).info()
    if is_first_process():
        printing.model_summary(info)
        printing.line(f"Saved {output}")
    _finish(info["images"]["skipped"])


@app.command()
def predict(
    model: ModelArgument,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Image files or DATA.")],
    false_alarm: FalseAlarm = None,
    form: Annotated[str, typer.Option("--format", help="table, csv or jsonl.")] = "table",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also list the K likeliest classes.")
    ] = None,
    cache: Annotated[
        bool, typer.Option(help="Keep a frozen backbone's features on disk, and reuse them.")
    ] = False,
    device: Device = "auto",
    precision: Precision = None,
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Name each image's class, or answer unknown."""
    writer = look_up("format", form, rows.WRITERS)
    from demur.model.model import load

    keep_freed_memory()
    loaded = load(model, device=device, precision=precision)
    predictions = loaded.stream(
        inputs, false_alarm, data_root, show_progress=not sys.stdout.isatty(), top=top, cache=cache
    )
    with reading_as(encoding):
        _finish(rows.write_all(predictions, writer(loaded.classes)))


@app.command()
def evaluate(
    model: ModelArgument,
    known: Annotated[str, typer.Option(help="Labelled DATA of the model's classes.")],
    unknown: Annotated[
        list[str] | None, typer.Option(help="DATA of other things; give it once for each set.")
    ] = None,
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
    _write(json_file, figures)
    _finish(len(figures["skipped"]))


@app.command()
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
    keep_freed_memory()
    figures = run(data, most_classes=most_classes, report=report, config=config, **options)
    printing.audit(figures)
    _write(json_file, figures)
    _finish(len(figures["skipped"]))


@app.command()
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
    device: Device = "auto",
    data_root: DataRoot = None,
    encoding: Encoding = None,
) -> None:
    """Set a new threshold and temperature from known images, without training."""
    from demur.api.calibrate import calibrate as run
    from demur.model.model import load

    check_writable(output)
    calibrated = run(
        load(model, device=device),
        data,
        false_alarm=false_alarm,
        per_class=per_class,
        confidence=confidence,
        data_root=data_root,
        encoding=encoding,
    )
    calibrated.save(output)
    printing.model_summary(info := calibrated.info())
    printing.line(f"Saved {output}")
    _finish(info["calibrated_on"]["skipped"])


@app.command()
def info(model: ModelArgument, json_file: Json = None) -> None:
    """What a model is, and how it was made."""
    from demur.model import file
    from demur.model.model import Model

    described = Model(file.read(model, needs_weights=False)).info()
    printing.model_summary(described)
    _write(json_file, described)


@app.command()
def export(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    check_on: Annotated[
        str | None, typer.Option(help="Check on up to 1,000 images of this DATA. [8 synthetic]")
    ] = None,
) -> None:
    """Write one ONNX file that holds the score and the threshold too."""
    from demur.model.model import load

    if output.resolve() == model.resolve():
        raise DemurError("The ONNX file would replace the model. Give another --output.")
    printing.export_check(output, load(model, device="cpu").export(output, check_on))


@app.command()
def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port.")] = 8000,
    max_megabytes: Annotated[float, typer.Option(min=0, help="Of one request.")] = 128,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Of one image.")] = 300,
    max_queue: Annotated[int, typer.Option(min=1, help="Images that may wait.")] = 256,
    upload_seconds: Annotated[float, typer.Option(min=0.1, help="That an upload may stall.")] = 10,
    device: Device = "auto",
    precision: Precision = None,
) -> None:
    """Serve POST /predict, GET /health and a drag-and-drop page."""
    for module in ("fastapi", "python_multipart", "uvicorn"):
        require(module, "serve")
    from demur.model.model import load
    from demur.server.limits import Limits
    from demur.server.run import run

    keep_freed_memory()
    limits = Limits(int(max_megabytes * 1e6), int(max_megapixels * 1e6), max_queue, upload_seconds)
    run(load(model, device=device, precision=precision), host, port, limits)


@app.command()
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
) -> None:
    """Rerun a table or figure of either paper, beside the paper's figures."""
    from demur.experiments import catalogue

    if experiment is None:
        printing.table(["Experiment", "What"], [[e.name, e.title] for e in catalogue.shipped()])
        return
    from demur.experiments.reproduce import reproduce as run

    check_writable(json_file)
    keep_freed_memory()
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
        **overrides,
    )
    printing.lines(result["markdown"])
    _write(json_file, result)


def _write(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        write_json(path, content)


def _finish(unreadable: int) -> None:
    if unreadable:
        raise typer.Exit(SOME_UNREADABLE)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with unwinding_on_sigterm():
            app(prog_name="demur")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (DemurError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(WRONG_CALL)
    except MemoryError:
        print("Error: Out of memory. Lower --batch-size or --size.", file=sys.stderr)
        sys.exit(WRONG_CALL)
