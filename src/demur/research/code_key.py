"""Keys that change whenever the code behind a kept run or score does."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_PACKAGE = Path(__file__).parents[1]
_CHANGE_NO_RUN = ("analysis", "cli", "report", "research", "server")


def key_of(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@cache
def package_key() -> str:
    """Of the source that trains and scores."""
    files = [
        path
        for path in sorted(_PACKAGE.rglob("*.py"))
        if path.relative_to(_PACKAGE).parts[0] not in _CHANGE_NO_RUN or path.name == "runs.py"
    ]
    return key_of([path.read_text(encoding="utf-8") for path in files])


def code_key(*used: object) -> str:
    """Of demur, and of a plugin's functions and classes with all that they refer to. It reads the
    loaded objects, since a notebook has no file, and a file may have changed since it ran."""
    return key_of([package_key(), _described(used, {})])


def _described(value: Any, seen: dict[int, object]) -> object:
    if value is None or isinstance(value, str | bytes | int | float | complex | Path | np.generic):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(key_of(_described(one, dict(seen))) for one in value)
    if isinstance(value, tuple | list):
        return [_described(one, seen) for one in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return _described(value.tolist(), seen)
    if isinstance(value, ModuleType | type | FunctionType) and _is_installed(value):
        return getattr(value, "__module__", ""), getattr(value, "__qualname__", value.__name__)
    if id(value) in seen:
        return list(seen).index(id(value))
    seen[id(value)] = value  # kept alive, so that no other object gets its id
    return _described(_contents(value), seen)


def _contents(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.items())
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, enclosed, used]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
    if not hasattr(value, "__dict__"):  # such as a slice, or an object with slots
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return [type(value), slots, re.sub("0x[0-9a-f]+", "", repr(value))]
    members = vars(value).items()
    own = [(name, one) for name, one in members if callable(one) or not name.startswith("__")]
    kinds = value.__bases__ if isinstance(value, type) else type(value)
    return [kinds, getattr(value, "__name__", None), own]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_installed(value: Any) -> bool:
    """Whether it is demur's, Python's or a library's."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    is_ours_or_pythons = name.partition(".")[0] in ("demur", *sys.stdlib_module_names)
    return is_ours_or_pythons or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
