"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from demur.base.errors import UnreadableImageError
from demur.base.version import VERSION
from demur.runtime.predictor import Predictor, unreadable_row
from demur.runtime.verdicts import Prediction
from demur.server.access import Access, guard
from demur.server.batcher import Batcher
from demur.server.decoders import Decoders
from demur.server.forms import REQUEST_BODY, uploaded_files
from demur.server.html import add_page
from demur.server.limits import Gate, Limits, Uploads, busy
from demur.server.metrics import Metrics
from demur.server.watch import Watch

T = TypeVar("T")
Row = dict[str, Any]
_ABOUT_PICTURES = (
    "Add `picture` to each row: a small data URI. Where that shows a heat map, `plain_picture` is "
    "the same without it."
)
# FastAPI's own page at /docs would load its scripts from the internet.
_PAGES = {"/": "predict.html", "/docs": "docs.html"}
_CLIENT_LEFT = 499  # nobody reads it, but a response needs a status
_REFUSALS: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has a key, and the request lacks it."},
    403: {"description": "A page of another site sent the request."},
    408: {"description": "The upload stalled."},
    413: {"description": "The body, an image or the number of images is above its limit."},
    422: {"description": "The form has no field `files`."},
    503: {"description": "The queue is full, or memory ran out."},
}


@dataclass
class Predictions:
    predictions: list[Prediction]


def create_app(
    model: Predictor, limits: Limits | None = None, access: Access | None = None
) -> FastAPI:
    limits, access = limits or Limits(), access or Access()
    batcher, decoders = Batcher(model), Decoders(model.preprocess, limits.pixels)
    uploads, admitted, watch = Uploads(), 0, Watch(model.false_alarm, model._most_false_alarms)
    figures = Metrics(model.classes, watch, lambda: admitted)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        decoders.close()
        batcher.close()

    app = FastAPI(title="demur", version=VERSION, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.uploads = uploads
    app.add_middleware(Gate, limits=limits, uploads=uploads)
    guard(app, access, public=[*_PAGES, "/openapi.json"])

    async def answer(upload: UploadFile, size: int, with_picture: bool) -> Row:
        path = upload.filename or ""
        pictures: Row = {"picture": None} if with_picture else {}
        try:
            pixels = await decoders.decode(upload, size)
            found = await asyncio.wrap_future(batcher.submit(path, pixels, with_picture))
            row = found.row
            if with_picture:
                pictures = await decoders.pictures(upload, size, found.heat_map)
        except UnreadableImageError as error:
            row = unreadable_row(model, path, str(error))
        watch.see(row)
        figures.count(row)
        return row.as_dict() | pictures

    async def answer_all(files: list[UploadFile], with_pictures: bool) -> list[Row]:
        nonlocal admitted
        if admitted + len(files) > limits.queue:
            raise busy()
        admitted += len(files)
        tasks = []
        try:
            sizes = await decoders.measure(files, with_pictures)
            for upload, size in zip(files, sizes, strict=True):
                tasks.append(asyncio.create_task(answer(upload, size, with_pictures)))
            return await asyncio.gather(*tasks)
        finally:
            admitted -= len(files)
            for task in tasks:
                task.cancel()

    @app.post(
        "/predict",
        response_model=Predictions,
        responses=_REFUSALS,
        openapi_extra={"requestBody": REQUEST_BODY},
    )
    async def predict(
        request: Request, pictures: Annotated[bool, Query(description=_ABOUT_PICTURES)] = False
    ) -> Response:
        """One prediction for each image, in order. An unreadable one gets its own `error`.
        Rows also hold `unsure` and `label_set` where the model has them."""
        try:
            async with uploaded_files(request, limits.queue) as files:
                rows = await _while_connected(request, answer_all(files, pictures))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except MemoryError as error:
            raise busy("The server ran out of memory.") from error
        return JSONResponse({"predictions": rows})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, Any]:
        """The classes, the queue, the recent share of unknown images and the drift alarm."""
        return {
            "status": "ok" if max(admitted, len(uploads)) < limits.queue else "busy",
            "classes": model.classes,
            "false_alarm": model.false_alarm,
            "queued": admitted,
            "requests": len(uploads),
            **watch.figures(),
        }

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """The same figures and the counts of each answer, for Prometheus."""
        return figures.exposition(request.headers.get("accept", ""))

    for route, name in _PAGES.items():
        add_page(app, route, name)
    return app


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """The work's result; if the client leaves first, whatever has not started is dropped."""

    async def left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
