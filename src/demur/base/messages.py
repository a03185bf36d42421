"""Notes and warnings. They go to the logger `demur`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from demur.base.text import printable

logger = logging.getLogger("demur")
_quiet = ContextVar("quiet", default=False)


class _Console(logging.Handler):
    """Prints to stderr, unless the host program's own logging already reaches the console."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
        if not any(getattr(one, "stream", 0) in (sys.stdout, sys.stderr) for one in handlers):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


logger.addHandler(_Console())
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def quiet(enabled: bool = True) -> Iterator[None]:
    """Hide notes and progress. Warnings still show."""
    token = _quiet.set(enabled or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def shows_notes() -> bool:
    return is_first_process() and not _quiet.get() and logger.isEnabledFor(logging.INFO)


def say(message: str) -> None:
    if shows_notes():
        logger.info(printable(message))


def warn(message: str) -> None:
    if is_first_process():
        logger.warning(printable(message))
