"""Leaving the host program's settings as they were, and keeping its modes out of the results."""

import importlib
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def sparing_the_host() -> Iterator[None]:
    """Undo what libraries do when they are first imported: torch, SciPy and others add warning
    filters, and rich draws from Python's generator."""
    before, generator = list(warnings.filters), random.getstate()
    importlib.import_module("rich.style")
    random.setstate(generator)
    try:
        with usual_dtypes(), ExitStack() as stack:
            if (torch := sys.modules.get("torch")) and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            yield
    finally:
        warnings.filters[:] = before  # type: ignore[index]


@contextmanager
def usual_dtypes() -> Iterator[None]:
    """Without the host's autocast, or its default dtype."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            if (default := torch.get_default_dtype()) != torch.float32:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(torch.float32)
        yield
