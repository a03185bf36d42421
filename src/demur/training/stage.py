"""What a recipe is made of."""

from dataclasses import dataclass, field

from demur.augment.transforms import ROTATIONS


@dataclass(frozen=True)
class Optimiser:
    """How a stage updates its weights."""

    kind: str  # sgd, adamw, or muon (on the filters, with SGD for the rest)
    learning_rate: float
    weight_decay: float
    schedule: str  # steps, linear or cosine


@dataclass(frozen=True)
class Augmentation:
    """How a stage makes its random views."""

    crop: str | None = "black"  # what padding shows: black or reflect; or inception
    least_area: float = 0.08  # of an Inception crop
    # Each of these three is used only where the options and the data allow it too.
    flips: bool = True
    turns: bool = True  # rotations by 90 degrees
    warps: bool = True  # RandAugment's and AugMix's tilts, shears and shifts
    transforms: tuple[str, ...] = ROTATIONS
    augment: str | None = None
    puzzle: float = 0.0
    puzzle_grid: int | None = None
    puzzle_label: str = "adaptive"
    mirrors_tiles: bool = False  # even without `flips`, as PuzzleShuffle's paper does


@dataclass(frozen=True)
class Stage:
    """Its weighted loss terms name the views that are made and the heads that are trained."""

    losses: dict[str, float]
    optimiser: Optimiser
    epochs: int
    batch_size: int
    augmentation: Augmentation = field(default_factory=Augmentation)
    network: int = 0
    trains_backbone: bool = True


@dataclass(frozen=True)
class Recipe:
    """A way to train a network: add one to RECIPES, and name it in `recipe=`."""

    stages: tuple[Stage, ...]
    backbone: str
    score: str
    adapts: bool = False  # whether length, width and batch follow the data and the machine
    published: bool = False  # it augments as its paper does, whatever the data
