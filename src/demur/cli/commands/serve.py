"""`demur serve`."""

from typing import Annotated

import typer

from demur.base.errors import require
from demur.cli.arguments import Device, ModelOrExport, Precision
from demur.cli.listening import AllowHost, Host, KeyFile, NoKey, Port


def serve(
    model: ModelOrExport,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    key_file: KeyFile = None,
    no_key: NoKey = False,
    allow_host: AllowHost = None,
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
