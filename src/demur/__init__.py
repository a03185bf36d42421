"""Labelled images in, a classifier that can answer "unknown" out."""

import importlib
from typing import TYPE_CHECKING, Any

from demur.base.errors import DemurError
from demur.base.version import VERSION

if TYPE_CHECKING:
    from demur.augment.puzzle_shuffle import PuzzleShuffle
    from demur.experiments.reproduce import reproduce
    from demur.model.model import Model, Prediction, load
    from demur.scores.detector import Detector
    from demur.scores.outputs import Needs, Outputs
    from demur.scores.registry import register_score
    from demur.workflows.audit import audit
    from demur.workflows.calibrate import calibrate
    from demur.workflows.evaluate import evaluate
    from demur.workflows.train import train
    from demur.workflows.wrap import wrap

__version__ = VERSION
__all__ = [
    "DemurError",
    "Detector",
    "Model",
    "Needs",
    "Outputs",
    "Prediction",
    "PuzzleShuffle",
    "audit",
    "calibrate",
    "evaluate",
    "load",
    "register_score",
    "reproduce",
    "train",
    "wrap",
]

# Imported on first use, so that `demur --help` does not wait for torch.
_HOMES = {
    "Detector": "scores.detector",
    "Model": "model.model",
    "Needs": "scores.outputs",
    "Outputs": "scores.outputs",
    "Prediction": "model.model",
    "PuzzleShuffle": "augment.puzzle_shuffle",
    "audit": "workflows.audit",
    "calibrate": "workflows.calibrate",
    "evaluate": "workflows.evaluate",
    "load": "model.model",
    "register_score": "scores.registry",
    "reproduce": "experiments.reproduce",
    "train": "workflows.train",
    "wrap": "workflows.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'demur' has no attribute '{name}'")
    return getattr(importlib.import_module(f"demur.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
