"""Refusing too much work before doing any of it."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.data.image_files import MAX_PIXELS


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 128_000_000
    pixels: int = MAX_PIXELS
    queue: int = 256  # images admitted and not yet answered


def busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})


class Gate:
    """Bounds each body, whether or not its length is declared, and the uploads under way."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self.app, self.limits, self.uploads = app, limits, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        too_large = HTTPException(413, f"The request is above {self.limits.body_bytes:,} bytes.")
        declared = Headers(scope=scope).get("content-length", "")
        refusal = busy() if self.uploads >= self.limits.queue else None
        if declared.isdecimal() and int(declared) > self.limits.body_bytes:
            refusal = too_large
        if refusal is not None:
            response = JSONResponse(
                {"detail": refusal.detail}, refusal.status_code, refusal.headers
            )
            return await response(scope, receive, send)
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.limits.body_bytes:
                raise too_large
            return message

        self.uploads += 1
        try:
            await self.app(scope, counting, send)
        finally:
            self.uploads -= 1
