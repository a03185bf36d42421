"""Checkpoints: weights, optimiser and generator state, and where the run stands."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.base import tensor_file
from demur.base.errors import DemurError
from demur.base.messages import say
from demur.training import distributed
from demur.training.optimisers import Optimisers

FORMAT_VERSION = 1
NOT_IN_FIRST_RELEASE = "near_copies"
SECONDS_WITHIN_EPOCH = 120
_MOST_TIME_SAVING = 0.03


@dataclass(frozen=True)
class Saved:
    tensors: dict[str, Tensor]
    header: dict[str, Any]

    def part(self, prefix: str) -> dict[str, Tensor]:
        start = f"{prefix}:"
        return {k.removeprefix(start): v for k, v in self.tensors.items() if k.startswith(start)}

    def restore_generator(self, device: torch.device) -> None:
        states = self.part(f"generator-{device.type}")
        if (state := states.get(str(distributed.rank()))) is not None:
            _set_generator_state(state, device)


def is_of_first_release(path: Path) -> bool:
    """Release 0.1 did not look for near copies, and scaled deep images otherwise. A run that it
    began must go on with the same images, and its later checkpoints keep this mark."""
    if not path.exists():
        return False
    return (
        NOT_IN_FIRST_RELEASE not in tensor_file.read(path, "checkpoint", FORMAT_VERSION)[1]["run"]
    )


class Checkpoints:
    """`run` identifies the data and settings; `plan` is what was chosen by timing the machine."""

    def __init__(self, path: Path | None, run: dict[str, Any], resume: bool) -> None:
        self.path, self.run = path, run
        self.plan: dict[str, Any] = {}
        self.last_save, self.cost = time.monotonic(), 0.0
        self.saved = distributed.from_first(self._read) if resume else None
        if self.saved is not None:
            self.plan = self.saved.header["plan"]

    def _read(self) -> Saved | None:
        if self.path is None or not self.path.exists():
            say("There is no checkpoint to resume; starting from the beginning.")
            return None
        saved = Saved(*tensor_file.read(self.path, "checkpoint", FORMAT_VERSION))
        # Only what the checkpoint knew of is compared, so later releases may add options.
        changed = [key for key, value in saved.header["run"].items() if self.run.get(key) != value]
        if changed:
            raise DemurError(
                f"{self.path} is from a run with different {', '.join(changed)}. "
                "Repeat that run's command, or leave out --resume to start again."
            )
        return saved

    def is_due(self, ends_epoch: bool) -> bool:
        if self.path is None:
            return False
        wait = max(self.cost / _MOST_TIME_SAVING, 0 if ends_epoch else SECONDS_WITHIN_EPOCH)
        return distributed.from_first(lambda: time.monotonic() - self.last_save >= wait)

    def save(
        self, networks: nn.Module, optimisers: Optimisers, sums: Tensor, position: dict[str, Any]
    ) -> None:
        assert self.path is not None
        start, device = time.monotonic(), optimisers.device
        generators = distributed.gathered(_generator_state(device))
        if distributed.rank() == 0:
            parts: dict[str, dict[Any, Tensor]] = {
                "networks": networks.state_dict(),
                "optimiser": optimisers.state(),
                f"generator-{device.type}": dict(enumerate(generators)),
                "epoch": {"losses": sums},
            }
            tensors = {f"{name}:{k}": v for name, part in parts.items() for k, v in part.items()}
            header = {"run": self.run, "plan": self.plan, **position}
            tensor_file.write(self.path, "checkpoint", FORMAT_VERSION, tensors, header)
        self.last_save = time.monotonic()
        self.cost = self.last_save - start


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_generator_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
