"""The `demur` command."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from demur.base.allocator import collect_cycles_rarely, keep_freed_memory
from demur.base.errors import DemurError, needing_the_full_install
from demur.base.scratch import unwinding_on_sigterm
from demur.base.spelling import speaking_of_flags
from demur.base.text import printable
from demur.base.threads import wait_without_spinning
from demur.base.version import VERSION
from demur.cli.commands.audit import audit
from demur.cli.commands.calibrate import calibrate
from demur.cli.commands.compare import compare
from demur.cli.commands.demo import demo
from demur.cli.commands.evaluate import evaluate
from demur.cli.commands.export import export
from demur.cli.commands.info import info
from demur.cli.commands.label import label
from demur.cli.commands.predict import predict
from demur.cli.commands.reproduce import reproduce
from demur.cli.commands.review import review
from demur.cli.commands.serve import serve
from demur.cli.commands.share import share
from demur.cli.commands.teach import teach
from demur.cli.commands.train import train
from demur.cli.ending import INTERRUPTED, WRONG_CALL
from demur.cli.parsing import Command

_COMMANDS = (
    *(demo, label, train, predict, review, teach, evaluate, compare),
    *(audit, calibrate, info, share, export, serve, reproduce),
)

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
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[Path] | None, typer.Option(help="A Python file of yours to run first, to add methods.")
    ] = None,
) -> None:
    if context.invoked_subcommand != "export":  # it frees whole copies of the model
        keep_freed_memory()
    if context.invoked_subcommand == "predict":  # others leave large tensors in cycles
        collect_cycles_rarely()
    for path in plugin or []:
        import runpy

        if not path.is_file():
            raise DemurError(f"There is no plugin file {path}.")
        sys.path.append(str(path.resolve().parent))  # for the modules beside it
        runpy.run_path(str(path))


for command in _COMMANDS:
    app.command(cls=Command)(command)  # type: ignore[type-var]


@speaking_of_flags()
def main() -> None:
    wait_without_spinning()
    warnings.filterwarnings("ignore", ".* decompression bomb")  # Pillow's limit is not demur's
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would give a file or a pipe its ANSI code page, which lacks most letters.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with unwinding_on_sigterm(), needing_the_full_install():
            app(prog_name="demur")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (DemurError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(WRONG_CALL)
    except MemoryError:
        print("Error: Out of memory. Lower --batch-size or --size.", file=sys.stderr)
        sys.exit(WRONG_CALL)
