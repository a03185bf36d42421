"""`demur serve`."""

from pathlib import Path
from typing import Annotated

import typer

from demur.base.errors import require
from demur.cli.arguments import (
    Device,
    ModelOrExport,
    Precision,
)


def serve(
    model: ModelOrExport,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port.")] = 8000,
    key_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Holds the key that requests must send. Or $DEMUR_KEY."),
    ] = None,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="Let anyone who reaches --host use the server.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name to answer to, such as a proxy's. Repeatable."),
    ] = None,
    max_megabytes: Annotated[float, typer.Option(min=0, help="Of one request.")] = 128,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Of one image.")] = 300,
    max_queue: Annotated[int, typer.Option(min=1, help="Images that may wait.")] = 256,
    upload_seconds: Annotated[float, typer.Option(min=0.1, help="That an upload may stall.")] = 10,
    device: Device = "auto",
    precision: Precision = None,
) -> None:
    """Serve POST /predict, GET /health, GET /metrics and a drag-and-drop page."""
    for module in ("fastapi", "prometheus_client", "python_multipart", "uvicorn"):
        require(module, "serve")
    from demur.api.load import load
    from demur.server.access import Access
    from demur.server.limits import Limits
    from demur.server.run import run

    access = Access.of(host, key_file, no_key, allow_host or ())
    limits = Limits(int(max_megabytes * 1e6), int(max_megapixels * 1e6), max_queue, upload_seconds)
    run(load(model, device=device, precision=precision), access, port, limits)
