"""Listening."""

import socket

import numpy as np
import uvicorn
from fastapi import FastAPI

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.runtime.predictor import Predictor
from demur.server.app import create_app
from demur.server.limits import Limits

_SECONDS_TO_FINISH = 20  # for the requests under way, once it is told to stop


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        )
        self.uploads = app.state.uploads

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.uploads.hurry()
        await super().shutdown(sockets)


def run(model: Predictor, host: str, port: int, limits: Limits) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The first image builds the engine, which takes seconds that no client should wait for.
    model.predict(np.zeros(model.preprocess.shape, np.uint8))
    name = f"[{host}]" if ":" in host else host
    say(f"Serving on http://{name}:{listener.getsockname()[1]}; Ctrl-C stops it.")
    Server(create_app(model, limits)).run(sockets=[listener])
