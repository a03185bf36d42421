"""The recipes that train a network. The papers' keep the papers' settings."""

from dataclasses import replace

from demur.networks.backbones.pretrained import DEFAULT
from demur.training.stage import Augmentation, Optimiser, Recipe, Stage
from demur.training.views import SHUFFLED_SHARE

_PUZZLE_PAPER = Optimiser("sgd", 0.1, 5e-4, "steps")
_CONSISTENCY_PAPER = Optimiser("sgd", 0.1, 1e-4, "steps")
_CONTRASTIVE = Optimiser("sgd", 0.1, 5e-4, "cosine")
MUON = Optimiser("muon", 0.03, 5e-4, "linear")
FINE_TUNING = Optimiser("adamw", 2e-4, 0.01, "linear")

_CONSISTENCY = {"cross-entropy": 1.0, "consistency": 1.0}
# Consistency alone is often blind to noise. A few finely shuffled images cure that at little cost.
_BOTH_PAPERS = {**_CONSISTENCY, "shuffled": SHUFFLED_SHARE}
_TUNED = Stage(_BOTH_PAPERS, MUON, 100, 512, Augmentation(crop="reflect"))


def _paper(terms: tuple[str, ...], optimiser: Optimiser, score: str, puzzle: float = 0) -> Recipe:
    losses = dict.fromkeys(("cross-entropy", *terms), 1.0)
    stage = Stage(losses, optimiser, 200, 128, Augmentation(puzzle=puzzle, mirrors_tiles=True))
    return Recipe((stage,), "resnet34-cifar", score, published=True)


RECIPES: dict[str, Recipe] = {
    "plain": _paper((), _PUZZLE_PAPER, "msp"),
    "puzzle-shuffle": _paper((), _PUZZLE_PAPER, "msp", puzzle=0.5),
    "consistency": _paper(("consistency",), _CONSISTENCY_PAPER, "augment-entropy"),
    "self-supervised": _paper(("rotation",), _CONSISTENCY_PAPER, "final"),
    "consistency-rotation": _paper(
        ("consistency", "rotation", "rotated-consistency"), _CONSISTENCY_PAPER, "final"
    ),
    "logit-norm": Recipe(
        (Stage({"logit-norm": 1.0}, _PUZZLE_PAPER, 200, 128),),
        "resnet34-cifar",
        "msp",
        published=True,
    ),
    "csi": Recipe(
        (
            Stage({"contrastive": 1.0}, _CONTRASTIVE, 700, 128),
            Stage(
                {"cross-entropy": 1.0, "joint": 1.0},
                replace(_PUZZLE_PAPER, weight_decay=1e-6),
                100,
                128,
                trains_backbone=False,
            ),
        ),
        "resnet34-cifar",
        "csi-ens",
        published=True,
    ),
    "scratch": Recipe((_TUNED,), "shallow", "energy-knn", adapts=True),
    "scratch-pair": Recipe(
        (
            replace(_TUNED, epochs=130),
            replace(_TUNED, losses={"joint-strong": 1.0}, epochs=240, network=1),
        ),
        "shallow",
        "energy-knn-joint",
        adapts=True,
    ),
    "scratch-rotation": Recipe(
        (replace(_TUNED, losses={"rotation": 1.0}, epochs=50),), "shallow", "rotation", adapts=True
    ),
    "fine-tune": Recipe(
        (Stage(_CONSISTENCY, FINE_TUNING, 8, 32, Augmentation(least_area=0.35)),),
        DEFAULT,
        "msp-mahalanobis",
    ),
}
