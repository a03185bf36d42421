"""A server of our own for the length of a test."""

import socket
import threading
from contextlib import contextmanager

import httpx

from demur.server.app import create_app
from demur.server.limits import Limits
from demur.server.run import Server


def serving(model, access=None, **limits):
    return serving_app(create_app(model, Limits(**limits), access))


@contextmanager
def serving_app(app):
    server = Server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(15)
    assert not thread.is_alive(), "the server did not stop"


def post(client, *contents):
    return client.post(
        "/predict", files=[("files", (f"{i}.png", c)) for i, c in enumerate(contents)]
    )
