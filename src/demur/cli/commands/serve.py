"""`demur serve`."""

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
    max_megabytes: Annotated[float, typer.Option(min=0, help="Of one request.")] = 128,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Of one image.")] = 300,
    max_queue: Annotated[int, typer.Option(min=1, help="Images that may wait.")] = 256,
    upload_seconds: Annotated[float, typer.Option(min=0.1, help="That an upload may stall.")] = 10,
    device: Device = "auto",
    precision: Precision = None,
) -> None:
    """Serve POST /predict, GET /health, GET /metrics and a drag-and-drop page."""
    for module in ("fastapi", "python_multipart", "uvicorn"):
        require(module, "serve")
    from demur.api.load import load
    from demur.server.limits import Limits
    from demur.server.run import run

    limits = Limits(int(max_megabytes * 1e6), int(max_megapixels * 1e6), max_queue, upload_seconds)
    run(load(model, device=device, precision=precision), host, port, limits)
