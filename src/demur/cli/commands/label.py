"""`demur label`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.base.errors import require
from demur.cli.arguments import Device
from demur.cli.listening import AllowHost, Host, KeyFile, NoKey, Port


def label(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The images; none is changed.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    model: Annotated[
        Path | None, typer.Option(metavar="START", help="A model to review with, and to teach.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the labels are kept. [FOLDER/demur-labels.csv]"),
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="frozen or fast. [frozen]")] = None,
    backbone: Annotated[str | None, typer.Option(help="A pretrained one, as for train.")] = None,
    false_alarm: Annotated[
        float | None, typer.Option(help="The share of known images to call unknown. [0.05]")
    ] = None,
    device: Device = "auto",
    host: Host = "127.0.0.1",
    port: Port = 8000,
    key_file: KeyFile = None,
    no_key: NoKey = False,
    allow_host: AllowHost = None,
) -> None:
    """Label a folder's images on a local page, and save a model from there."""
    for module in ("fastapi", "prometheus_client", "python_multipart", "uvicorn"):
        require(module, "serve")
    from demur.api.label import open_session
    from demur.server.access import Access
    from demur.server.labelling import run

    access = Access.of(host, key_file, no_key, allow_host or ())
    training = {"recipe": recipe, "backbone": backbone, "false_alarm": false_alarm}
    run(open_session(folder, output, model, labels, device, **training), access, port)
