"""Which recipe `auto` and `best` stand for, on which backbone, at which size, and why."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from demur.base.errors import DemurError, unknown_name
from demur.base.messages import warn
from demur.base.options import TrainOptions, names_in
from demur.datasets.survey import ImageStats, survey
from demur.fitting.inputs import TrainingData
from demur.fitting.planning import backbones, budget
from demur.fitting.trained.resuming import checkpoint_to_resume
from demur.images import versions
from demur.images.boxes import Box
from demur.images.decode import Preprocess
from demur.networks import tiles
from demur.networks.backbones import pretrained
from demur.networks.backbones.pretrained import PHOTO_SIDE, TimmSource
from demur.networks.backbones.resnet import LARGEST_SMALL_SIDE
from demur.networks.network import BACKBONES
from demur.training import distributed
from demur.training.recipes import RECIPES

FROZEN = "frozen"
MANY_IMAGES = 5000
ONE_CLASS_SCRATCH = "scratch-rotation"
_MOST_SHRINKING = 2  # of a side, for one class
_CPU = torch.device("cpu")
_LEAST_SIDE = 16
_TRY_FROZEN = "Where pretrained weights are allowed, --recipe frozen often detects better."
_TRY_SCRATCH = (
    "With thousands of images unlike everyday photos, --recipe scratch or fine-tune may detect "
    "better."
)


@dataclass(frozen=True)
class Plan:
    recipe: str
    backbone: str
    sources: dict[str, TimmSource]  # by name; none for one of our own backbones
    why: str
    measured: dict[str, object] = field(default_factory=dict)  # while choosing it

    @property
    def source(self) -> TimmSource | None:
        """The one that takes the largest images."""
        return max(self.sources.values(), key=lambda source: source.side, default=None)

    @property
    def is_pretrained(self) -> bool:
        return self.source is not None and self.source.folder is not None

    def as_record(self) -> dict[str, object]:
        record = {"recipe": self.recipe, "why": self.why, "pretrained": self.is_pretrained}
        return record | self.measured


def check_recipe(name: str) -> None:
    if name not in (known := ["auto", "fast", "best", FROZEN, *RECIPES]):
        raise unknown_name("recipe", name, known)


def make_plan(
    data: TrainingData, options: TrainOptions, device: torch.device
) -> tuple[Plan, Preprocess]:
    resumed = checkpoint_to_resume(options)
    version = versions.LATEST if resumed is None else resumed.selection.image_version
    region = Box(*options.region) if options.region else None
    stats = survey(data.images, version, region)
    plan = distributed.agreed(
        lambda: choose(options, stats, len(data.images), device, resumed is not None),
        gist=lambda plan: f"{plan.recipe} with {plan.backbone}",
    )
    preprocess = replace(_preprocess(plan, options, stats), version=version, region=region)
    if plan.recipe == FROZEN and options.minutes and not (options.size or options.one_class):
        assert plan.source is not None
        count = budget.frozen_passes(len(data.images), options) + len(data.validation or ())
        count *= len(plan.sources)
        side = budget.frozen_side(plan.source, count, options.minutes * 60, device)
        preprocess = replace(preprocess, height=side, width=side)
    return plan, preprocess


def _preprocess(plan: Plan, options: TrainOptions, images: ImageStats) -> Preprocess:
    adapts = plan.recipe not in RECIPES or RECIPES[plan.recipe].adapts
    if options.size is not None:
        size = options.size, options.size
    elif options.one_class and plan.recipe == FROZEN and plan.source is not None:
        size = _size_for_patches(images.upright or (images.height, images.width), plan.source.side)
    elif plan.source is not None and plan.is_pretrained:
        size = plan.source.side, plan.source.side
    elif images.side <= LARGEST_SMALL_SIDE:
        size = max(images.height, _LEAST_SIDE), max(images.width, _LEAST_SIDE)
    else:
        side = LARGEST_SMALL_SIDE if adapts else min(images.side, PHOTO_SIDE)
        size = side, side
    # The benchmarks crop other sets to their centre; a user's photo is better seen whole.
    resize = options.resize or ("squash" if adapts or plan.is_pretrained else "crop")
    return Preprocess(*size, resize, images.levels)


def _size_for_patches(shape: tuple[float, float], usual_side: int) -> tuple[int, int]:
    """The images' own proportions and size, between the backbone's usual area and four times
    that; more where they would lose small defects. The steps are coarse, so that a few more
    images seldom change it."""
    area, step = shape[0] * shape[1], usual_side // 4
    usual = min(max(area, usual_side**2), 4 * usual_side**2)
    scale = math.sqrt(max(usual, min(area / _MOST_SHRINKING**2, tiles.MOST_PIXELS)) / area)
    most = tiles.MOST_SIDE // step
    height, width = (step * min(most, math.ceil(side * scale / step - 0.1) or 1) for side in shape)
    return height, width


def choose(
    options: TrainOptions,
    images: ImageStats,
    count: int,
    device: torch.device = _CPU,
    is_resumed: bool = False,
) -> Plan:
    frozen = partial(_frozen, options, count, device)
    if options.speed and options.recipe in RECIPES:
        raise DemurError(f"--speed chooses among frozen backbones, not for '{options.recipe}'.")
    if options.recipe in (FROZEN, "fast") or options.speed:
        return frozen("")
    if options.recipe in RECIPES:
        return _trained(options.recipe, options, "")
    scratch = (
        "scratch-pair" if options.recipe == "best" and options.turns is not False else "scratch"
    )
    size = f"{count:,} images of about {images.width} x {images.height} pixels"
    is_small = images.side <= LARGEST_SMALL_SIDE
    if options.backbone in BACKBONES or options.pretrained is False:
        return _trained(scratch, options, f"The backbone has no pretrained weights. {_TRY_FROZEN}")
    otherwise = "" if options.one_class else _TRY_SCRATCH
    if options.backbone is not None or options.pretrained:
        return frozen(f"The backbone is pretrained, so it is kept frozen. {otherwise}".strip())
    if is_resumed:
        return _trained(scratch, options, "The checkpoint is of a network that trains.")
    if is_small and count >= MANY_IMAGES:
        return _trained(scratch, options, f"{size} are enough to train from scratch. {_TRY_FROZEN}")
    if is_small and (given := options.flags_given(*names_in("schedule", "method"))):
        why = f"The images are small and {given[0]} asks for training a network. {_TRY_FROZEN}"
        return _trained(scratch, options, why)
    kind = "few" if is_small else "photo-sized"
    return frozen(f"{size} are {kind}, so a pretrained backbone suits. {otherwise}".strip())


def stronger_option(
    recipe: str, options: TrainOptions, count: int, device: torch.device = _CPU
) -> str | None:
    """What would make a better model than the plan with this recipe did, in more time."""
    if recipe == "scratch" and options.turns is not False:
        return "--recipe scratch-pair"
    if recipe != FROZEN or options.backbone or options.speed or options.minutes:
        return None
    both = [backbones.STRONGEST, backbones.SECOND]
    is_tried = backbones.usual_names(options, count, device) == both
    return None if is_tried else f"--backbone {','.join(both)}"


def _frozen(options: TrainOptions, count: int, device: torch.device, why: str) -> Plan:
    if options.backbone in BACKBONES or options.pretrained is False:
        raise DemurError("The frozen recipe needs a pretrained backbone, such as dinov2-small.")
    if given := options.flags_given(*names_in("method")):
        raise DemurError(
            f"{given[0]} changes how a network trains, but a frozen backbone does not train. "
            "Add --recipe fine-tune or --recipe scratch."
        )
    if options.one_class:
        _check_for_patches(options)
    sources = backbones.find_backbones(options, count, device)
    of_views = "crops", "puzzle_label", "similarity_backbone", "similarity_size"
    if given := options.flags_given(*names_in("schedule"), *of_views, "log", "tensorboard"):
        warn(f"A frozen backbone does not train, so {', '.join(given)} will have no effect.")
    if options.views and not (options.score or options.one_class):
        warn("The learnt score sees one view of each image, so --views will have no effect.")
    return Plan(FROZEN, " and ".join(sources), sources, why)


def _check_for_patches(options: TrainOptions) -> None:
    if options.score not in (None, "patch-distance"):
        raise DemurError(f"--one-class compares patches, so it cannot use '{options.score}'.")
    if len(pretrained.names_in(options.backbone or pretrained.DEFAULT)) > 1:
        raise DemurError("--one-class takes one backbone.")
    if given := options.flags_given("minutes", "views"):
        warn(f"With --one-class, {given[0]} has no effect. Its time follows --size.")


def _trained(recipe: str, options: TrainOptions, why: str) -> Plan:
    if options.one_class and recipe in ("scratch", "scratch-pair"):
        recipe = ONE_CLASS_SCRATCH
    if options.one_class and recipe not in (ONE_CLASS_SCRATCH, "self-supervised"):
        raise DemurError(
            f"The recipe '{recipe}' learns from classes. With --one-class, choose auto, scratch "
            "or self-supervised."
        )
    if recipe == ONE_CLASS_SCRATCH and not options.one_class:
        raise DemurError(f"The recipe '{recipe}' learns no classes; add --one-class.")
    backbone = options.backbone or RECIPES[recipe].backbone
    if options.precision == "int8" or len(pretrained.names_in(backbone)) > 1:
        raise DemurError("Several backbones, and --precision int8, are for --recipe frozen alone.")
    if backbone not in BACKBONES:
        source = pretrained.find(backbone, options.pretrained is not False, tuple(BACKBONES))
        if options.width:
            warn(f"{backbone} has a width of its own, so --width will have no effect.")
        return Plan(recipe, backbone, {backbone: source}, why)
    if options.pretrained:
        raise DemurError(f"'{backbone}' has no pretrained weights. Name a timm --backbone.")
    return Plan(recipe, backbone, {}, why)
