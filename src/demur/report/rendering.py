"""A template and its values as one HTML file that needs nothing else."""

import os
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import jinja2

from demur.base.files import PathLike, write_text
from demur.base.messages import say
from demur.base.text import printable
from demur.images.pictures import data_uri
from demur.report.cards import Picture


def write(path: PathLike, template: str, pictures: Iterable[Picture], **values: Any) -> None:
    """`pictures` are all those on the page, so that each gets a name that tells it apart."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("demur.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=lambda share, digits=0: f"{share:.{digits}%}",
        span=_span,
        data_uri=data_uri,
        short_name=_namer({picture.path for picture in pictures}),
    )
    write_text(path, environment.get_template(template).render(**values))
    say(f"Wrote {os.fspath(path)}.")


def _span(ends: tuple[float, float]) -> str:
    """With as many decimals as tell the ends apart."""
    digits = next((n for n in (0, 1) if f"{ends[0]:.{n}%}" != f"{ends[1]:.{n}%}"), 2)
    return f"{100 * ends[0]:.{digits}f} to {ends[1]:.{digits}%}"


def _namer(paths: set[str]) -> Callable[[str], str]:
    def short_name(path: str) -> str:
        """The file's name, with as many folders as it takes to differ from the others."""
        parts, others = PurePath(path).parts, by_name.get(PurePath(path).name, set())
        for count in range(1, len(parts)):
            if all(other[-count:] != parts[-count:] for other in others - {parts}):
                return printable(str(PurePath(*parts[-count:])))
        return printable(path)

    by_name: dict[str, set[tuple[str, ...]]] = {}
    for one in map(PurePath, paths):
        by_name.setdefault(one.name, set()).add(one.parts)
    return short_name
