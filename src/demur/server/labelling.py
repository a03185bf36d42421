"""The routes of the labelling page. They know an image by its number, and never by a path."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse

from demur.base.errors import DemurError
from demur.base.messages import say, warn
from demur.base.text import counted, printable
from demur.server.access import Access, guard
from demur.server.html import add_page
from demur.server.limits import Gate, Limits, Uploads
from demur.server.run import Server, listen

if TYPE_CHECKING:
    from demur.labelling.session import Session

_LIMITS = Limits(body_bytes=1_000_000)
_SMALL, _LARGE = 256, 1280  # a picture's longer side
# No other site may frame the page, and so steer its keys; and no cache keeps a photo.
_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}


@dataclass
class Labelling:
    images: list[int]
    name: str | None = None  # None takes their labels away
    refuse: bool = False


@dataclass
class Renaming:
    old: str
    new: str


def create_app(session: "Session", access: Access | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.uploads = Uploads()

    @app.middleware("http")
    async def add_headers(request: Request, reply: Callable[..., Awaitable[Response]]) -> Response:
        response = await reply(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(Gate, limits=_LIMITS, uploads=app.state.uploads)
    guard(app, access or Access(), public=["/"])
    add_page(app, "/", "label.html")

    @app.exception_handler(DemurError)
    def explain(_: Request, error: DemurError) -> Response:
        return JSONResponse({"detail": printable(str(error))}, 400)

    @app.get("/state")
    def state(
        view: str | None = None, at: int = 0, image: Annotated[list[int] | None, Query()] = None
    ) -> Response:
        return JSONResponse(session.state(view, at, image or ()))

    app.include_router(_by_number(session), prefix="/{listing}")
    return app


def _by_number(session: "Session") -> APIRouter:
    def same_images(listing: str) -> None:
        if listing != session.listing:
            raise HTTPException(409, "The server was started again. Load the page again.")

    routes = APIRouter(dependencies=[Depends(same_images)])

    @routes.get("/pictures/{number}")
    def picture(number: int, large: bool = False) -> dict[str, Any]:
        return {"picture": session.picture(number, _LARGE if large else _SMALL)}

    @routes.post("/label")
    def label(change: Labelling) -> dict[str, Any]:
        return {"label": session.give(change.images, change.name, change.refuse)}

    @routes.post("/rename")
    def rename(change: Renaming) -> dict[str, Any]:
        return {"label": session.rename(change.old, change.new)}

    @routes.post("/undo")
    def undo() -> dict[str, Any]:
        return {"images": session.undo()}

    @routes.post("/redo")
    def redo() -> dict[str, Any]:
        return {"images": session.redo()}

    @routes.post("/pass")
    def pass_round() -> None:
        session.pass_round()

    @routes.post("/save", status_code=202)
    def save() -> None:
        session.save()

    return routes


def run(session: "Session", access: Access, port: int) -> None:
    listener, url = listen(access, port)
    images, labels = counted(len(session.images), "image"), session.labels
    say(f"{images}, {len(labels.of):,} with a label. Each label goes to {labels.path} at once.")
    if absent := labels.about_absent:
        warn(absent)
    say(f"Label them on {url}; Ctrl-C stops it.")
    if not (access.key or access.is_loopback):
        say("There is no key: anyone who reaches this address may see and label the images.")
    session.start()
    try:
        Server(create_app(session, access)).run(sockets=[listener])
    finally:
        session.close()
