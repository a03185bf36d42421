"""From a recipe, the user's options and the data, to the stages and networks that will train."""

from dataclasses import replace

import torch

from demur.augment.transforms import ROTATIONS, TRANSFORMS
from demur.base.errors import DemurError, look_up
from demur.base.options import TrainOptions
from demur.data.decode import Preprocess
from demur.data.survey import Survey
from demur.networks.network import NetworkSpec
from demur.networks.pretrained import PHOTO_SIDE
from demur.networks.resnet import LARGEST_SMALL_SIDE
from demur.training.losses import AUGMIX_WEIGHT, TERMS, TRANSFORM_TERMS
from demur.training.recipes import FINE_TUNING, MUON, RECIPES
from demur.training.stage import Augmentation, Optimiser, Stage
from demur.workflows.choosing import Choice

CPU_WIDTH = 0.25
_LEAST_SIDE = 16
_CPU_BATCH = 128
_CPU_PIXELS = 144_000 * 32 * 32  # three passes over CIFAR-10: a quarter of an hour on two cores
_GPU_PIXELS = 4_800_000 * 32 * 32
_PHOTO_BATCH = 32
_TRANSFORMER_RATE = 2e-5
_USUAL_RATES = {"sgd": 0.1, "muon": MUON.learning_rate, "adamw": 1e-3}


def plan_preprocess(choice: Choice, options: TrainOptions, images: Survey) -> Preprocess:
    adapts = choice.recipe not in RECIPES or RECIPES[choice.recipe].adapts
    if options.size is not None:
        size = options.size, options.size
    elif choice.source is not None and choice.is_pretrained:
        size = choice.source.side, choice.source.side
    elif images.side <= LARGEST_SMALL_SIDE:
        size = max(images.height, _LEAST_SIDE), max(images.width, _LEAST_SIDE)
    else:
        side = LARGEST_SMALL_SIDE if adapts else min(images.side, PHOTO_SIDE)
        size = side, side
    # The benchmarks crop other sets to their centre; a user's photo is better seen whole.
    resize = options.resize or ("squash" if adapts or choice.is_pretrained else "crop")
    return Preprocess(*size, resize, images.levels)


def plan_width(choice: Choice, options: TrainOptions, device: torch.device) -> float:
    narrow = RECIPES[choice.recipe].adapts and device.type == "cpu" and choice.backbone == "shallow"
    return options.width or (CPU_WIDTH if narrow else 1.0)


def plan_stages(
    choice: Choice, options: TrainOptions, size: tuple[int, int], count: int, device: torch.device
) -> list[Stage]:
    recipe = RECIPES[choice.recipe]
    first = recipe.stages[0]
    epochs, batch_size = first.epochs, first.batch_size
    is_large = max(size) > LARGEST_SMALL_SIDE
    if choice.is_pretrained:
        epochs = RECIPES["fine-tune"].stages[0].epochs
    elif recipe.adapts:
        pixels = count * size[0] * size[1]
        on_gpu = round(epochs * min(1, _GPU_PIXELS / pixels))
        epochs = max(3, min(30, round(_CPU_PIXELS / pixels)) if device.type == "cpu" else on_gpu)
        batch_size = min(_CPU_BATCH if device.type == "cpu" else batch_size, max(32, count // 16))
    stages = [
        replace(
            stage,
            losses=_losses(stage, options) if stage is first else stage.losses,
            optimiser=_optimiser(stage.optimiser, choice, options),
            batch_size=options.batch_size or (_PHOTO_BATCH if is_large else batch_size),
            augmentation=_augmentation(stage, stage is first, options, size),
        )
        for stage in recipe.stages
    ]
    turning = any(stage.losses.keys() & TRANSFORM_TERMS for stage in stages)
    if turning and not options.turns and set(stages[0].augmentation.transforms) & set(ROTATIONS):
        raise DemurError(
            f"The recipe '{choice.recipe}' learns from turned images, which --no-turns forbids. "
            "Choose another recipe, or other --transforms such as invert."
        )
    return with_epochs(stages, options.epochs or epochs)


def with_epochs(stages: list[Stage], epochs: int) -> list[Stage]:
    """`epochs` is the first stage's; later stages keep their proportion to it."""
    scale = epochs / stages[0].epochs
    return [replace(stage, epochs=max(1, round(stage.epochs * scale))) for stage in stages]


def plan_specs(stages: list[Stage], base: NetworkSpec) -> list[NetworkSpec]:
    specs = []
    for index in range(max(stage.network for stage in stages) + 1):
        heads = {TERMS[n].head for stage in stages if stage.network == index for n in stage.losses}
        transforms = stages[0].augmentation.transforms
        extra = tuple(sorted(heads - {"class"}))
        specs.append(replace(base, extra_heads=extra, transforms=transforms))
    return specs


def _losses(stage: Stage, options: TrainOptions) -> dict[str, float]:
    losses = dict(stage.losses)
    if options.losses is not None:
        losses = {}
        for term in options.losses:
            name, _, weight = term.partition(":")
            look_up("loss term", name, TERMS)
            if not (weight or "1").replace(".", "", 1).isdecimal():
                raise DemurError(f"The weight in '{term}' must be a number, as in consistency:0.5.")
            losses[name] = float(weight or 1)
    if options.augment == "augmix":
        losses.setdefault("jensen-shannon", AUGMIX_WEIGHT)
    if options.outliers is not None:
        losses.setdefault("outliers", 1.0)
    elif "outliers" in losses:
        raise DemurError("The loss term 'outliers' needs --outliers DATA.")
    return losses


def _optimiser(usual: Optimiser, choice: Choice, options: TrainOptions) -> Optimiser:
    if choice.source is not None and choice.is_pretrained:
        is_transformer = any(
            k in choice.source.architecture for k in ("vit", "deit", "swin", "eva")
        )
        usual = (
            replace(FINE_TUNING, learning_rate=_TRANSFORMER_RATE) if is_transformer else FINE_TUNING
        )
    elif choice.source is not None and usual.kind == "muon":
        # Muon here fixes each filter's norm, which suits only filters followed by batch norm.
        usual = replace(FINE_TUNING, learning_rate=_USUAL_RATES["adamw"])
    if options.optimiser not in (None, usual.kind):
        kind = str(options.optimiser)
        usual = replace(usual, kind=kind, learning_rate=_USUAL_RATES[kind])
    decay = usual.weight_decay if options.weight_decay is None else options.weight_decay
    return replace(
        usual, learning_rate=options.learning_rate or usual.learning_rate, weight_decay=decay
    )


def _augmentation(
    stage: Stage, is_first: bool, options: TrainOptions, size: tuple[int, int]
) -> Augmentation:
    usual = stage.augmentation
    for name in options.transforms or ():
        look_up("transform", name, TRANSFORMS)
    crop = "inception" if max(size) > LARGEST_SMALL_SIDE else usual.crop
    changed = replace(
        usual,
        crop=crop if options.crops else None,
        flips=options.flips,
        turns=options.turns,
        transforms=options.transforms or usual.transforms,
    )
    if not is_first:
        return changed
    if options.puzzle_grid is not None and options.puzzle_grid > min(size):
        raise DemurError(f"--puzzle-grid cannot exceed the image's side, {min(size)}.")
    implied = 0.5 if options.puzzle_grid is not None or options.puzzle_label != "adaptive" else 0
    return replace(
        changed,
        augment=options.augment,
        puzzle=(usual.puzzle or implied) if options.puzzle is None else options.puzzle,
        puzzle_grid=options.puzzle_grid,
        puzzle_label="adaptive" if options.puzzle_label == "cosine" else options.puzzle_label,
    )
