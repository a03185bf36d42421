"""What a stopped run needs in order to go on, and when it is worth saving."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from demur.training import distributed
from demur.training.optimisers import Optimisers

SECONDS_WITHIN_EPOCH = 120
_MOST_TIME_SAVING = 0.03


@dataclass(frozen=True)
class TrainingState:
    tensors: dict[str, dict[str, Tensor]]  # by group and name
    stage: int
    step: int
    history: list[dict[str, Any]]

    def restore(self, optimisers: Optimisers) -> Tensor:
        """Sets the optimisers and the random generator; returns the epoch's sums of losses."""
        device = optimisers.device
        optimisers.restore(self.tensors.get("optimiser", {}))
        generators = self.tensors.get(f"generator-{device.type}", {})  # none from another device
        if (state := generators.get(str(distributed.rank()))) is not None:
            _set_generator_state(state, device)
        return self.tensors["epoch"]["losses"].to(device)


class Checkpoints:
    """Hands the state to `write`, if there is one, as often as costs little of the run's time."""

    def __init__(
        self, write: Callable[[TrainingState], None] | None, saved: TrainingState | None = None
    ) -> None:
        self.write, self.saved = write, saved
        self.last_save, self.cost = time.monotonic(), 0.0

    def is_due(self, ends_epoch: bool) -> bool:
        if self.write is None:
            return False
        wait = max(self.cost / _MOST_TIME_SAVING, 0 if ends_epoch else SECONDS_WITHIN_EPOCH)
        return distributed.from_first(lambda: time.monotonic() - self.last_save >= wait)

    def save(
        self, networks: nn.Module, optimisers: Optimisers, sums: Tensor, **position: Any
    ) -> None:
        assert self.write is not None
        start, device = time.monotonic(), optimisers.device
        generators = distributed.gathered(_generator_state(device))
        if distributed.rank() == 0:
            tensors = {
                "networks": networks.state_dict(),
                "optimiser": optimisers.state(),
                f"generator-{device.type}": {str(rank): one for rank, one in enumerate(generators)},
                "epoch": {"losses": sums},
            }
            self.write(TrainingState(tensors, **position))
        self.last_save = time.monotonic()
        self.cost = self.last_save - start


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_generator_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
