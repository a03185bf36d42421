"""The routes."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files as package_files
from typing import Annotated, Any

from fastapi import FastAPI, File, HTTPException, UploadFile
from fastapi.responses import HTMLResponse

from demur.base.errors import ImageTooLargeError, UnreadableImageError
from demur.base.version import VERSION
from demur.data.image_files import MAX_PIXELS, opened
from demur.data.streaming import THREADS
from demur.model.model import Model, Prediction
from demur.server.batcher import Batcher
from demur.server.limits import Gate, Limits, busy

_REFUSALS: dict[int | str, dict[str, Any]] = {
    413: {"description": "The body, an image or the number of images is above its limit."},
    503: {"description": "The queue is full."},
}


@dataclass
class Predictions:
    predictions: list[Prediction]


def create_app(model: Model, limits: Limits | None = None) -> FastAPI:
    limits = limits or Limits()
    batcher, decoders, admitted = Batcher(model), ThreadPoolExecutor(THREADS), 0
    page = (package_files("demur.server") / "page.html").read_text(encoding="utf-8")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        decoders.shutdown()
        batcher.close()

    app = FastAPI(title="demur", version=VERSION, lifespan=lifespan, redoc_url=None)
    app.add_middleware(Gate, limits=limits)

    def check_pixels(uploads: list[UploadFile]) -> None:
        for upload in uploads:
            with suppress(UnreadableImageError):  # reported in that image's own row
                try:
                    with opened(_content(upload), min(limits.pixels, MAX_PIXELS)):
                        pass
                except ImageTooLargeError as error:
                    raise HTTPException(413, f"{upload.filename}: {error}.") from error

    async def answer(upload: UploadFile) -> Prediction:
        path, loop = upload.filename or "", asyncio.get_running_loop()
        try:
            pixels = await loop.run_in_executor(
                decoders, lambda: model.parts.preprocess(_content(upload))
            )
        except UnreadableImageError as error:
            return Prediction(path, error=str(error))
        return await asyncio.wrap_future(batcher.submit(path, pixels))

    @app.post("/predict", responses=_REFUSALS)
    async def predict(files: Annotated[list[UploadFile], File()]) -> Predictions:
        """One prediction for each image, in order. An unreadable one gets its own `error`."""
        nonlocal admitted
        if len(files) > limits.queue:
            raise HTTPException(413, f"Send at most {limits.queue} images in one request.")
        if admitted + len(files) > limits.queue:
            raise busy()
        admitted += len(files)
        try:
            await asyncio.to_thread(check_pixels, files)
            return Predictions(list(await asyncio.gather(*map(answer, files))))
        finally:
            admitted -= len(files)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        found = {"classes": model.classes, "false_alarm": model.false_alarm, "queued": admitted}
        return {"status": "ok", **found}

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    async def home() -> str:
        return page

    return app


def _content(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
