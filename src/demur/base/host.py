"""Leaving the host program's settings as they were."""

import importlib
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sparing_the_host() -> Iterator[None]:
    """Undo what libraries do when they are first imported: torch, SciPy and others add warning
    filters, and rich draws from Python's generator."""
    before, generator = list(warnings.filters), random.getstate()
    importlib.import_module("rich.style")
    random.setstate(generator)
    try:
        yield
    finally:
        warnings.filters[:] = before  # type: ignore[index]
