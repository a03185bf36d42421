"""Listening."""

import asyncio
import socket

import numpy as np
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from demur.base.errors import DemurError
from demur.base.messages import say
from demur.runtime.predictor import Predictor
from demur.server.access import Access
from demur.server.app import create_app
from demur.server.limits import Limits

_SECONDS_TO_FINISH = 20  # for the requests under way, once it is told to stop
SECONDS_FOR_HEADERS = 10


class Connection(H11Protocol):
    """Closed if a request's headers are late. uvicorn would wait for ever, and hold the socket."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        self._expect_headers()
        super().on_response_complete()

    def _expect_headers(self) -> None:
        self._headers_due = self.loop.call_later(SECONDS_FOR_HEADERS, self._close_if_waiting)

    def _close_if_waiting(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app, http=Connection, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH
        )
        super().__init__(config)
        self.uploads = app.state.uploads

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.uploads.hurry()
        await super().shutdown(sockets)


def listen(access: Access, port: int) -> tuple[socket.socket, str]:
    """The socket, and its URL."""
    try:
        listener = socket.create_server((access.host, port), family=access.family, backlog=2048)
    except OSError as error:
        raise DemurError(
            f"Cannot listen on {access.host}, port {port}: {error.strerror}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{access.url_host}:{listener.getsockname()[1]}"


def run(model: Predictor, access: Access, port: int, limits: Limits) -> None:
    listener, url = listen(access, port)
    # The first image builds the engine, which takes seconds that no client should wait for.
    model._decider()(np.zeros((1, *model.preprocess.shape), np.uint8))
    say(f"Serving on {url}; Ctrl-C stops it.")
    if access.key:
        say("Requests need the key.")
    elif not access.is_loopback:
        say("There is no key: anyone who reaches this address may use it.")
    Server(create_app(model, limits, access)).run(sockets=[listener])
