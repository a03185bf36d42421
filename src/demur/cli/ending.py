"""How a command ends."""

from pathlib import Path
from typing import Any

import typer

from demur.base.files import write_json

SOME_UNREADABLE, WRONG_CALL, INTERRUPTED = 1, 2, 130


def write_if_asked(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        write_json(path, content)


def finish(unreadable: int) -> None:
    if unreadable:
        raise typer.Exit(SOME_UNREADABLE)
