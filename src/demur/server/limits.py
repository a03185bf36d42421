"""Refusing too much work before doing any of it."""

import asyncio
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.images.image_files import MAX_PIXELS

_LEAST_BYTES_A_SECOND = 4000
_SECONDS_TO_COUNT_AS_STALLED = 1.0  # when another upload needs the place, or the server stops


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 128_000_000
    pixels: int = MAX_PIXELS
    queue: int = 256  # images admitted and not yet answered
    upload_seconds: float = 10  # how long an upload may stall


def busy(cause: str = "The queue is full.") -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


class Upload:
    """One request's body, bounded in size and time whether or not its length is declared."""

    def __init__(self, receive: Receive, limits: Limits) -> None:
        self._receive, self._limits = receive, limits
        self._now = asyncio.get_running_loop().time
        self._received, self._is_complete = 0, False
        self._timeout: asyncio.Timeout | None = None
        self._patience = limits.upload_seconds
        self._paid_until = self._now()  # each byte buys time, so that a trickle ends too

    @property
    def stalled_seconds(self) -> float:
        return 0 if self._timeout is None else self._now() - self._paid_until

    def allow(self, seconds: float) -> None:
        """Shorten the time for which it may stall."""
        self._patience = min(self._patience, seconds)
        if self._timeout is not None and not self._timeout.expired():
            self._timeout.reschedule(self._paid_until + self._patience)

    async def receive(self) -> Message:
        if self._is_complete:
            return await self._receive()
        try:
            async with asyncio.timeout_at(self._paid_until + self._patience) as self._timeout:
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(408, "The upload stalled.", {"Connection": "close"}) from None
        finally:
            self._timeout = None
        size = len(message.get("body", b""))
        self._received += size
        self._paid_until = min(self._now(), self._paid_until + size / _LEAST_BYTES_A_SECOND)
        self._is_complete = not message.get("more_body")
        if self._received > self._limits.body_bytes:
            raise _too_large(self._limits)
        return message


class Uploads(set[Upload]):
    """The requests under way."""

    def drop_a_stalled_one(self) -> bool:
        slowest = max(self, key=lambda upload: upload.stalled_seconds)
        if slowest.stalled_seconds < _SECONDS_TO_COUNT_AS_STALLED:
            return False
        slowest.allow(0)
        self.remove(slowest)
        return True

    def hurry(self) -> None:
        for upload in self:
            upload.allow(_SECONDS_TO_COUNT_AS_STALLED)


class Gate:
    """Bounds the number of requests under way, and each one's body."""

    def __init__(self, app: ASGIApp, limits: Limits, uploads: Uploads) -> None:
        self.app, self.limits, self.uploads = app, limits, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        if refusal := self._refusal(scope):
            content = {"detail": refusal.detail}
            response = JSONResponse(content, refusal.status_code, refusal.headers)
            return await response(scope, receive, send)
        self.uploads.add(upload := Upload(receive, self.limits))
        try:
            await self.app(scope, upload.receive, send)
        finally:
            self.uploads.discard(upload)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        declared = Headers(scope=scope).get("content-length", "")
        if declared.isdecimal() and int(declared) > self.limits.body_bytes:
            return _too_large(self.limits)
        if len(self.uploads) >= self.limits.queue and not self.uploads.drop_a_stalled_one():
            return busy()
        return None


def _too_large(limits: Limits) -> HTTPException:
    return HTTPException(413, f"The request is above {limits.body_bytes:,} bytes.")
