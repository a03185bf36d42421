"""The pages, each served as one file that loads nothing else."""

import re
from importlib.resources import files

from starlette.applications import Starlette
from starlette.responses import HTMLResponse


def add_page(app: Starlette, route: str, name: str) -> None:
    """A comment such as `/* style.css */` stands for that file of `pages/`."""
    page = re.sub(r"/\* (\w+\.(?:css|js)) \*/", lambda found: _read(found[1]), _read(name))
    app.add_route(route, lambda _: HTMLResponse(page), include_in_schema=False)


def _read(name: str) -> str:
    return (files("demur.server") / "pages" / name).read_text(encoding="utf-8")
