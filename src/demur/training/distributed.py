"""Several processes under torchrun. Outside `joined`, everything here does nothing: a process
group of the caller's own is no sign that the other processes make the same call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from demur.base import environment
from demur.base.errors import DemurError

T = TypeVar("T")
_PATIENCE = timedelta(hours=6)  # the other processes wait while the first decodes or fits scores
_is_joined = ContextVar("is_joined", default=False)


def is_active() -> bool:
    return _is_joined.get()


def rank() -> int:
    return dist.get_rank() if is_active() else 0


def world_size() -> int:
    return dist.get_world_size() if is_active() else 1


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Join the processes that torchrun started, and yield this one's device."""
    if environment.number("WORLD_SIZE", 1) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", _local_rank())
        torch.cuda.set_device(device)
    starts_group = not dist.is_initialized()
    if starts_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    before = _is_joined.set(True)
    try:
        yield device
    finally:
        _is_joined.reset(before)
        if starts_group:
            dist.destroy_process_group()


def _local_rank() -> int:
    return int(environment.number("LOCAL_RANK", 0))


def gathered(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if not is_active():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def from_first(make: Callable[[], T]) -> T:
    """What the first process makes, on all of them, so that they decide alike."""
    return gathered(make() if rank() == 0 else None)[0]  # type: ignore[return-value]


def agreed(make: Callable[[], T], gist: Callable[[T], object]) -> T:
    """What each process makes for itself. If one fails, or their gists differ, all of them stop:
    the others would wait for it for ever."""
    try:
        made = make()
    except DemurError as error:
        gathered(f"Process {rank()}: {error}")
        raise
    gists = gathered(gist(made))
    if differing := [one for one in gists if one != gist(made)]:
        raise DemurError(f"The processes disagree: {gist(made)}, against: {differing[0]}")
    return made


def mean(values: Tensor) -> Tensor:
    if is_active():
        dist.all_reduce(values)
    return values / world_size()


@contextmanager
def first_on_each_machine_first() -> Iterator[None]:
    """One process fills a machine's caches; the others then find them full."""
    waits = is_active() and _local_rank() != 0
    if waits:
        dist.barrier()
    yield
    if is_active() and not waits:
        dist.barrier()
