"""Listening."""

import socket

import uvicorn

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.model.model import Model
from demur.server.app import create_app
from demur.server.limits import Limits


def run(model: Model, host: str, port: int, limits: Limits) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = f"[{host}]" if ":" in host else host
    say(f"Serving on http://{name}:{listener.getsockname()[1]}; Ctrl-C stops it.")
    config = uvicorn.Config(create_app(model, limits), log_level="warning")
    uvicorn.Server(config).run(sockets=[listener])
