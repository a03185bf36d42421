"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files as package_files
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, File, Request, Response, UploadFile
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from demur.base.errors import UnreadableImageError
from demur.base.version import VERSION
from demur.model.model import Model, Prediction
from demur.server.batcher import Batcher
from demur.server.decoders import Decoders
from demur.server.limits import Gate, Limits, Uploads, busy

T = TypeVar("T")
_CLIENT_LEFT = 499  # nobody reads it, but a response needs a status
_REFUSALS: dict[int | str, dict[str, Any]] = {
    408: {"description": "The upload stalled."},
    413: {"description": "The body, an image or the number of images is above its limit."},
    503: {"description": "The queue is full, or memory ran out."},
}


@dataclass
class Predictions:
    predictions: list[Prediction]


def create_app(model: Model, limits: Limits | None = None) -> FastAPI:
    limits = limits or Limits()
    batcher, decoders = Batcher(model), Decoders(model.parts.preprocess, limits.pixels)
    uploads, admitted = Uploads(), 0
    page = (package_files("demur.server") / "page.html").read_text(encoding="utf-8")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        decoders.close()
        batcher.close()

    app = FastAPI(title="demur", version=VERSION, lifespan=lifespan, redoc_url=None)
    app.state.uploads, app.state.limits = uploads, limits
    app.router.route_class = _ManyFilesRoute
    app.add_middleware(Gate, limits=limits, uploads=uploads)

    async def answer(upload: UploadFile, size: int) -> Prediction:
        path = upload.filename or ""
        try:
            pixels = await decoders.decode(upload, size)
        except UnreadableImageError as error:
            return Prediction(path, error=str(error))
        return await asyncio.wrap_future(batcher.submit(path, pixels))

    async def answer_all(files: list[UploadFile]) -> list[Prediction]:
        sizes = await decoders.measure(files)
        tasks = [asyncio.create_task(one) for one in map(answer, files, sizes)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    @app.post("/predict", responses=_REFUSALS)
    async def predict(request: Request, files: Annotated[list[UploadFile], File()]) -> Predictions:
        """One prediction for each image, in order. An unreadable one gets its own `error`."""
        nonlocal admitted
        if admitted + len(files) > limits.queue:
            raise busy()
        admitted += len(files)
        try:
            return Predictions(await _while_connected(request, answer_all(files)))
        except MemoryError as error:
            raise busy("The server ran out of memory.") from error
        finally:
            admitted -= len(files)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {
            "status": "ok" if max(admitted, len(uploads)) < limits.queue else "busy",
            "classes": model.classes,
            "false_alarm": model.false_alarm,
            "queued": admitted,
            "requests": len(uploads),
        }

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    async def home() -> str:
        return page

    return app


class _ManyFilesRoute(APIRoute):
    """Parses the form before FastAPI does, which would stop at 1,000 files."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            most = request.app.state.limits.queue
            try:
                await request.form(max_files=most)
            except HTTPException as error:
                if error.detail.startswith("Too many files"):
                    raise HTTPException(413, f"Send at most {most} images at once.") from error
                raise
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            except ValueError as error:
                raise HTTPException(400, "There was an error parsing the body") from error
            return await handle(request)

        return parse_and_handle


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The work's result; if the client leaves first, whatever has not started is dropped."""

    async def left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(_CLIENT_LEFT, "The client left.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
