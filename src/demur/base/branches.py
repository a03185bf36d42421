"""Independent work as parallel branches of a CUDA graph. Small kernels leave most of a GPU idle,
so their replay then takes little more than the longest branch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

Result = TypeVar("Result")
_is_branching = ContextVar("is_branching", default=False)


@contextmanager
def branching() -> Iterator[None]:
    """Around a capture. Outside one, streams would cost the host more than they save."""
    token = _is_branching.set(True)
    try:
        yield
    finally:
        _is_branching.reset(token)


def in_branches(works: Sequence[Callable[[], Result]]) -> list[Result]:
    """Each work's result: on a stream of its own while `branching`, and otherwise in turn."""
    if torch.compiler.is_compiling() or not _is_branching.get():
        return [work() for work in works]
    trunk, results = torch.cuda.current_stream(), []
    streams = [torch.cuda.Stream() for _ in works]
    for work, stream in zip(works, streams, strict=True):
        stream.wait_stream(trunk)
        with torch.cuda.stream(stream):
            results.append(work())
    for stream in streams:
        trunk.wait_stream(stream)
    return results
