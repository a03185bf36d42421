"""What a table's cell holds, beyond text."""

import ast
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from demur.datasets.labels import meaning
from demur.images import arrays

_BITS = {"0": False, "1": True, "false": False, "true": True}


def bit(text: str) -> bool | None:
    return _BITS.get(meaning(text or "0"))


def parsed(cell: Any) -> Any:
    """A list or an object that was saved into a cell as JSON, or as pandas prints it."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def unwrapped(cell: Any) -> Any:
    """Hugging Face stores an image as its bytes or its path."""
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def is_image(cell: Any) -> bool:
    return isinstance(cell, bytes | Image.Image) or (arrays.is_array(cell) and cell.ndim > 1)
