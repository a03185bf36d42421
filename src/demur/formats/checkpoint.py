"""The checkpoint file: what a run was asked, what it chose, and how far it has come."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from demur.base import tensor_file
from demur.base.errors import DemurError
from demur.formats.migrations import upgraded_checkpoint
from demur.training.checkpoints import TrainingState

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Selection:
    """How the images that a network trains on were read, and picked from the rest."""

    image_version: int
    near_copies: bool
    copies_count_once: bool  # towards the images that are held out
    split_seed: int


@dataclass(frozen=True)
class TrainingPlan:
    """What the options left to the machine or to the data. A resumed run does not choose again."""

    width: float
    epochs: int
    batch_size: int
    losses: list[str] | None  # as the option has them; None for the recipe's
    flips: bool
    turns: bool
    warps: bool


@dataclass(frozen=True)
class Checkpoint:
    run: dict[str, Any]  # the options that shape the weights, and a hash of the images
    selection: Selection
    plan: TrainingPlan
    state: TrainingState


def write(path: Path, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    groups = state.tensors.items()
    tensors = {f"{group}:{name}": one for group, named in groups for name, one in named.items()}
    header = {
        "run": checkpoint.run,
        "selection": asdict(checkpoint.selection),
        "plan": asdict(checkpoint.plan),
        "stage": state.stage,
        "step": state.step,
        "history": state.history,
    }
    tensor_file.write(path, "checkpoint", FORMAT_VERSION, tensors, header)


def read(path: Path) -> Checkpoint:
    tensors, header = tensor_file.read(path, "checkpoint", FORMAT_VERSION)
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition(":")
        groups[group][name] = tensor
    try:
        header = upgraded_checkpoint(header)
        return Checkpoint(
            dict(header["run"]),
            Selection(**header["selection"]),
            TrainingPlan(**header["plan"]),
            TrainingState(dict(groups), header["stage"], header["step"], header["history"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DemurError(
            f"{path} is damaged: its header is not a checkpoint's ({error})."
        ) from error
