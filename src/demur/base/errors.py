"""Errors whose message is written for the user."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

from demur.base.spelling import for_the_caller

T = TypeVar("T")
_NOT_IN_LIGHT_INSTALL = ("torch", "scipy", "sklearn", "safetensors", "matplotlib", "threadpoolctl")


class DemurError(ValueError):
    """A wrong call or unusable input. The command prints the message and exits with 2."""

    def __str__(self) -> str:
        return for_the_caller(super().__str__())


class NoLabelsError(DemurError):
    """The images have no labels at all, which some commands can do without."""


class UnreadableImageError(DemurError):
    """One image cannot be read; the others can go on."""


class ImageTooLargeError(UnreadableImageError):
    """An image's header claims more pixels than the limit."""


class OutOfMemoryError(DemurError, MemoryError):
    """The machine's fault and not the input's, so nothing is skipped because of it."""


class UnavailableError(DemurError):
    """A data set or pretrained weights are not on this machine and cannot be fetched."""


class DivergedError(DemurError):
    """Training blew up, so there is no model."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def unknown_name(kind: str, name: str, known: Iterable[str]) -> DemurError:
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if len(names) <= 50 else ""
    return DemurError(f"Unknown {kind} '{name}'.{hint}{choices}")


def look_up(kind: str, name: str, registry: Mapping[str, T]) -> T:
    if name not in registry:
        raise unknown_name(kind, name, registry)
    return registry[name]


def install_hint(extra: str) -> str:
    package = "." if importlib.util.find_spec("torch") else "./light"
    return f"install it from demur's source folder with: pip install '{package}[{extra}]'"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DemurError(f"This needs the '{extra}' extra; {install_hint(extra)}") from error


@contextmanager
def needing_the_full_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _NOT_IN_LIGHT_INSTALL:
            raise
        raise DemurError(
            f"This needs {error.name}. The light install runs only predict, serve and info, on a "
            "file from `demur export`. For the rest, run `pip install .` in demur's source folder."
        ) from error
