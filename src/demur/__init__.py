"""Labelled images in, a classifier that can answer "unknown" out."""

import importlib
from typing import TYPE_CHECKING, Any

from demur.base.errors import DemurError, needing_the_full_install
from demur.base.host import sparing_the_host
from demur.base.version import VERSION

if TYPE_CHECKING:
    from demur.api.audit import audit
    from demur.api.calibrate import calibrate
    from demur.api.compare import compare
    from demur.api.estimator import DemurClassifier
    from demur.api.evaluate import evaluate
    from demur.api.load import load
    from demur.api.review import review
    from demur.api.train import train
    from demur.api.wrap import wrap
    from demur.augment.fixed_views import View
    from demur.augment.puzzle_shuffle import PuzzleShuffle
    from demur.base.keywords import TrainKwargs
    from demur.features.outputs import Needs, Outputs
    from demur.metrics.records import Figures
    from demur.model.model import Model
    from demur.networks.network import NetworkOutput
    from demur.research.reproduce import reproduce
    from demur.runtime.exported import ExportedModel
    from demur.runtime.verdicts import FullPrediction, Prediction
    from demur.scores.detector import Detector, TestViews
    from demur.scores.registry import register_score
    from demur.training.losses import TERMS, Term
    from demur.training.recipes import RECIPES
    from demur.training.stage import Augmentation, Optimiser, Recipe, Stage
    from demur.training.views import Key, Targets

__version__ = VERSION
__all__ = [
    "RECIPES",
    "TERMS",
    "Augmentation",
    "DemurClassifier",
    "DemurError",
    "Detector",
    "ExportedModel",
    "Figures",
    "FullPrediction",
    "Key",
    "Model",
    "Needs",
    "NetworkOutput",
    "Optimiser",
    "Outputs",
    "Prediction",
    "PuzzleShuffle",
    "Recipe",
    "Stage",
    "Targets",
    "Term",
    "TestViews",
    "TrainKwargs",
    "View",
    "audit",
    "calibrate",
    "compare",
    "evaluate",
    "load",
    "register_score",
    "reproduce",
    "review",
    "train",
    "wrap",
]

# Imported on first use, so that `demur --help` does not wait for torch.
_HOMES = {
    "api.audit": ("audit",),
    "api.calibrate": ("calibrate",),
    "api.compare": ("compare",),
    "api.estimator": ("DemurClassifier",),
    "api.evaluate": ("evaluate",),
    "api.load": ("load",),
    "api.review": ("review",),
    "api.train": ("train",),
    "api.wrap": ("wrap",),
    "augment.fixed_views": ("View",),
    "augment.puzzle_shuffle": ("PuzzleShuffle",),
    "base.keywords": ("TrainKwargs",),
    "research.reproduce": ("reproduce",),
    "metrics.records": ("Figures",),
    "model.model": ("Model",),
    "networks.network": ("NetworkOutput",),
    "runtime.exported": ("ExportedModel",),
    "runtime.verdicts": ("Prediction", "FullPrediction"),
    "scores.detector": ("Detector", "TestViews"),
    "features.outputs": ("Needs", "Outputs"),
    "scores.registry": ("register_score",),
    "training.losses": ("TERMS", "Term"),
    "training.recipes": ("RECIPES",),
    "training.stage": ("Augmentation", "Optimiser", "Recipe", "Stage"),
    "training.views": ("Key", "Targets"),
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                with sparing_the_host(), needing_the_full_install():
                    return getattr(importlib.import_module(f"demur.{home}"), name)
        raise AttributeError(f"module 'demur' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
