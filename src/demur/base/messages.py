"""Notes and warnings. They go to the logger `demur`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from demur.base import environment
from demur.base.spelling import for_the_caller
from demur.base.text import printable

logger = logging.getLogger("demur")
_least_shown = ContextVar("least_shown", default=logging.INFO)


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
def quiet(enabled: bool = True, warnings_too: bool = False) -> Iterator[None]:
    """Hide notes and progress."""
    level = logging.ERROR if warnings_too else logging.WARNING if enabled else logging.INFO
    token = _least_shown.set(max(level, _least_shown.get()))
    try:
        yield
    finally:
        _least_shown.reset(token)


def _shows(level: int) -> bool:
    return is_first_process() and level >= _least_shown.get() and logger.isEnabledFor(level)


def is_first_process() -> bool:
    return environment.text("RANK") in (None, "0")


def shows_notes() -> bool:
    return _shows(logging.INFO)


def say(message: str) -> None:
    if shows_notes():
        logger.info(printable(for_the_caller(message)))


def warn(message: str) -> None:
    if _shows(logging.WARNING):
        logger.warning(printable(for_the_caller(message)))
