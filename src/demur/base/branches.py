"""Independent work as parallel branches of a CUDA graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def in_branches(works: Iterable[Callable[[], Result]], device: torch.device) -> list[Result]:
    """Each work's result. While a graph is captured, each gets a stream of its own: small kernels
    leave most of a GPU idle, so the replay then takes little more than the longest work."""
    is_eager_cuda = device.type == "cuda" and not torch.compiler.is_compiling()
    if not (is_eager_cuda and torch.cuda.is_current_stream_capturing()):
        return [work() for work in works]
    trunk, streams, results = torch.cuda.current_stream(), [], []
    for work in works:
        streams.append(torch.cuda.Stream())
        streams[-1].wait_stream(trunk)
        with torch.cuda.stream(streams[-1]):
            results.append(work())
    for stream in streams:
        trunk.wait_stream(stream)
    return results
