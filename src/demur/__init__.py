"""Labelled images in, a classifier that can answer "unknown" out."""

import ast
import importlib.resources
from typing import Any

from demur.base.errors import needing_the_full_install
from demur.base.host import sparing_the_host
from demur.base.version import VERSION

# Each name is imported on first use, so that `demur --help` does not wait for torch. lazy-loader
# does the same, but training from scratch must run on GPU images that lack it.
_HOMES = {
    name.name: line.module
    for line in ast.parse((importlib.resources.files(__name__) / "__init__.pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for name in line.names
}
__all__ = sorted(_HOMES)
__version__ = VERSION


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'demur' has no attribute '{name}'")
    with sparing_the_host(), needing_the_full_install():
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
