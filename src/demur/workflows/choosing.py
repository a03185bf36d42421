"""Which recipe `auto` and `best` stand for, and why."""

from dataclasses import dataclass

from demur.base.errors import DemurError, UnavailableError, unknown_name
from demur.base.options import TrainOptions
from demur.base.progress import warn
from demur.data.survey import Survey
from demur.networks import pretrained
from demur.networks.network import BACKBONES
from demur.networks.pretrained import TimmSource
from demur.networks.resnet import LARGEST_SMALL_SIDE
from demur.training.recipes import RECIPES

FROZEN = "frozen"
MANY_IMAGES = 5000
_LARGEST_FALLBACK_SIDE = 128
_SCHEDULE_OPTIONS = ("epochs", "width", "batch_size", "optimiser", "learning_rate", "weight_decay")
_METHOD_OPTIONS = ("losses", "outliers", "augment", "puzzle", "puzzle_grid", "transforms", "head")
_TRY_FROZEN = "Where pretrained weights are allowed, --recipe frozen often detects better."
_TRY_SCRATCH = (
    "With thousands of images unlike everyday photos, --recipe scratch or fine-tune may detect "
    "better."
)


@dataclass(frozen=True)
class Choice:
    recipe: str
    backbone: str
    source: TimmSource | None  # None for one of our own backbones
    why: str

    @property
    def is_pretrained(self) -> bool:
        return self.source is not None and self.source.folder is not None


def check_recipe(name: str) -> None:
    if name not in (known := ["auto", "best", FROZEN, *RECIPES]):
        raise unknown_name("recipe", name, known)


def choose(options: TrainOptions, images: Survey, count: int) -> Choice:
    if options.recipe == FROZEN:
        return _frozen(options, "")
    if options.recipe in RECIPES:
        return _trained(options.recipe, options, "")
    scratch = "scratch-pair" if options.recipe == "best" and options.turns else "scratch"
    size = f"{count:,} images of about {images.width} x {images.height} pixels"
    is_small = images.side <= LARGEST_SMALL_SIDE
    if options.backbone in BACKBONES or options.pretrained is False:
        return _trained(scratch, options, f"The backbone has no pretrained weights. {_TRY_FROZEN}")
    if options.backbone is not None or options.pretrained:
        return _frozen(options, f"The backbone is pretrained, so it is kept frozen. {_TRY_SCRATCH}")
    if is_small and count >= MANY_IMAGES:
        return _trained(scratch, options, f"{size} are enough to train from scratch. {_TRY_FROZEN}")
    if is_small and (given := _given(options, _SCHEDULE_OPTIONS + _METHOD_OPTIONS)):
        why = f"The images are small and {given[0]} asks for training a network. {_TRY_FROZEN}"
        return _trained(scratch, options, why)
    try:
        kind = "few" if is_small else "photo-sized"
        return _frozen(
            options, f"{size} are {kind}, so a pretrained backbone suits. {_TRY_SCRATCH}"
        )
    except UnavailableError as error:
        if images.side > _LARGEST_FALLBACK_SIDE:
            raise
        warn(str(error))
        why = f"There are no pretrained weights here, and {size} are small. {_TRY_FROZEN}"
        return _trained(scratch, options, why)


def _given(options: TrainOptions, names: tuple[str, ...]) -> list[str]:
    defaults = TrainOptions()
    given = [name for name in names if getattr(options, name) != getattr(defaults, name)]
    return [f"--{name.replace('_', '-')}" for name in given]


def _frozen(options: TrainOptions, why: str) -> Choice:
    backbone = options.backbone or pretrained.DEFAULT
    if backbone in BACKBONES or options.pretrained is False:
        raise DemurError("The frozen recipe needs a pretrained backbone, such as dinov2-small.")
    if given := _given(options, _METHOD_OPTIONS):
        raise DemurError(
            f"{given[0]} changes how a network trains, but a frozen backbone does not train. "
            "Add --recipe fine-tune or --recipe scratch."
        )
    source = pretrained.find(backbone, True, tuple(BACKBONES))
    if given := _given(options, (*_SCHEDULE_OPTIONS, "log", "tensorboard")):
        warn(f"A frozen backbone does not train, so {', '.join(given)} will have no effect.")
    return Choice(FROZEN, backbone, source, why)


def _trained(recipe: str, options: TrainOptions, why: str) -> Choice:
    backbone = options.backbone or RECIPES[recipe].backbone
    if backbone not in BACKBONES:
        source = pretrained.find(backbone, options.pretrained is not False, tuple(BACKBONES))
        return Choice(recipe, backbone, source, why)
    if options.pretrained:
        raise DemurError(f"'{backbone}' has no pretrained weights. Name a timm --backbone.")
    return Choice(recipe, backbone, None, why)
