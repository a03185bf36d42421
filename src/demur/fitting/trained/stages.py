"""From a recipe, the user's options and the data, to the stages and networks that will train."""

from dataclasses import replace
from typing import Any

import torch

from demur.augment.transforms import ROTATIONS, TRANSFORMS
from demur.base.errors import DemurError, look_up
from demur.base.options import TrainOptions
from demur.fitting.planning.plan import Plan
from demur.fitting.trained.geometry import Geometry
from demur.networks.backbones.resnet import LARGEST_SMALL_SIDE
from demur.networks.network import NetworkSpec
from demur.training.losses import AUGMIX_WEIGHT, TERMS, TRANSFORM_TERMS
from demur.training.recipes import FINE_TUNING, MUON, RECIPES
from demur.training.stage import Augmentation, Optimiser, Stage

CPU_WIDTH = 0.25
_CPU_BATCH = 128
_CPU_PIXELS = 192_000 * 32 * 32  # four passes over CIFAR-10: a quarter of an hour on two cores
_GPU_PIXELS = 4_800_000 * 32 * 32
_PHOTO_BATCH = 32
_TRANSFORMER_RATE = 2e-5
_USUAL_RATES = {"sgd": 0.1, "muon": MUON.learning_rate, "adamw": 1e-3}


def plan_width(plan: Plan, options: TrainOptions, device: torch.device) -> float:
    if plan.source is not None:
        return 1.0
    narrow = RECIPES[plan.recipe].adapts and device.type == "cpu" and plan.backbone == "shallow"
    return options.width or (CPU_WIDTH if narrow else 1.0)


def plan_stages(
    plan: Plan, options: TrainOptions, size: tuple[int, int], count: int, device: torch.device
) -> list[Stage]:
    first, *later = RECIPES[plan.recipe].stages
    first = replace(first, losses=_losses(first, options))
    epochs = options.epochs or _usual_epochs(plan, count * size[0] * size[1], device)
    batch_size = options.batch_size or _usual_batch_size(plan, size, count, device)
    stages = [
        replace(
            stage,
            optimiser=_optimiser(stage.optimiser, plan, options),
            batch_size=batch_size,
            augmentation=_augmentation(stage, index == 0, options, size),
        )
        for index, stage in enumerate([first, *later])
    ]
    if options.turns is False and learns_rotations(stages):
        raise DemurError(
            f"The recipe '{plan.recipe}' learns from rotated images, which --no-turns forbids. "
            "Choose another recipe, or other --transforms such as invert."
        )
    return with_epochs(stages, epochs)


def _usual_epochs(plan: Plan, pixels: int, device: torch.device) -> int:
    recipe = RECIPES["fine-tune" if plan.is_pretrained else plan.recipe]
    epochs = recipe.stages[0].epochs
    if not recipe.adapts:
        return epochs
    if device.type == "cpu":
        return max(3, min(30, round(_CPU_PIXELS / pixels)))
    return max(3, round(epochs * min(1, _GPU_PIXELS / pixels)))


def _usual_batch_size(plan: Plan, size: tuple[int, int], count: int, device: torch.device) -> int:
    recipe = RECIPES[plan.recipe]
    if max(size) > LARGEST_SMALL_SIDE:
        return _PHOTO_BATCH
    if plan.is_pretrained or not recipe.adapts:
        return recipe.stages[0].batch_size
    largest = _CPU_BATCH if device.type == "cpu" else recipe.stages[0].batch_size
    return min(largest, max(32, count // 16))


def learns_transforms(stages: list[Stage]) -> bool:
    return any(stage.losses.keys() & TRANSFORM_TERMS for stage in stages)


def learns_rotations(stages: list[Stage]) -> bool:
    has_rotations = not set(stages[0].augmentation.transforms).isdisjoint(ROTATIONS)
    return has_rotations and learns_transforms(stages)


def with_geometry(stages: list[Stage], allowed: Geometry) -> list[Stage]:
    off: dict[str, Any] = {name: False for name, is_on in allowed._asdict().items() if not is_on}
    return [replace(stage, augmentation=replace(stage.augmentation, **off)) for stage in stages]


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


def _optimiser(usual: Optimiser, plan: Plan, options: TrainOptions) -> Optimiser:
    if plan.source is not None and plan.is_pretrained:
        is_transformer = any(k in plan.source.architecture for k in ("vit", "deit", "swin", "eva"))
        usual = (
            replace(FINE_TUNING, learning_rate=_TRANSFORMER_RATE) if is_transformer else FINE_TUNING
        )
    elif plan.source is not None and usual.kind == "muon":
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
