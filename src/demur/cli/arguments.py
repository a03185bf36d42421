"""Arguments that several commands share."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from demur.base.options import TrainOptions

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A folder of class folders, a CSV, an .npz, or a name like cifar10."
    ),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A .demur file.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of these options; flags win.")]
DataRoot = Annotated[str | None, typer.Option(help="Where benchmark sets lie. [$DEMUR_DATA]")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
FalseAlarm = Annotated[
    float | None, typer.Option(help="The share of known images to call unknown. [the model's]")
]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the figures as JSON.")]
Precision = Annotated[str, typer.Option(help="float32, or bf16 where the processor has it.")]
Report = Annotated[Path | None, typer.Option(help="Also write a self-contained HTML report.")]

_TRAINING_HELP = {
    "recipe": "auto, best, frozen, fine-tune, scratch, scratch-pair, or a paper's: plain, "
    "puzzle-shuffle, consistency, consistency-rotation, self-supervised, csi, logit-norm. [auto]",
    "backbone": "shallow, resnet18-cifar, resnet34-cifar, wrn-28-10, densenet-bc-100, "
    "dinov2-small, a timm name, or a folder of weights.",
    "pretrained": "Whether a timm backbone starts from its published weights. [yes]",
    "width": "Multiplies the channels of a built-in backbone.",
    "size": "The side, in pixels, that images are resized to.",
    "resize": "squash keeps the whole image; crop keeps its proportions.",
    "head": "linear, scaled-cosine or g-odin. [linear]",
    "epochs": "Passes over the data.",
    "minutes": "Fit the network and the schedule to this machine and this time.",
    "batch_size": "Images in a step, over all processes.",
    "optimiser": "sgd, muon or adamw.",
    "learning_rate": "The peak rate.",
    "weight_decay": "For all weights but Muon's.",
    "losses": "Loss terms instead of the recipe's, such as cross-entropy,consistency:0.5.",
    "outliers": "DATA of other things, trained towards a uniform label.",
    "crops": "Random crops. [yes]",
    "flips": "Mirror images; turn off for text and digits. [yes]",
    "turns": "Quarter turns, where the recipe uses them; turn off for text and digits. [yes]",
    "transforms": "What the rotation head tells apart. [rot90,rot180,rot270]",
    "augment": "Add cutout, mixup, cutmix, resizemix, augmix or puzzle-mix.",
    "puzzle": "The chance of PuzzleShuffle for each image.",
    "puzzle_grid": "A fixed number of tiles a side.",
    "puzzle_label": "adaptive, one-hot, uniform, ssim or cosine. [adaptive]",
    "similarity_backbone": "The pretrained network of the cosine label. [resnet34]",
    "score": "What decides unknown; docs/scores.md lists them. [the recipe's]",
    "views": "Test-time views of the scores that average several.",
    "false_alarm": "The share of known images that may be called unknown. [0.05]",
    "folds": "How images are held out: random, ordered or group. [random]",
    "device": "auto, cpu, cuda or cuda:N. [auto]",
    "precision": "Of training: auto, float32 or bf16. [auto]",
    "compile": "Fuse the network and RandAugment with torch.compile. [no]",
    "seed": "Seeds the split, the weights and the augmentation. [0]",
    "cache": "Keep a frozen backbone's features for the next run. [yes]",
    "data_root": "Where benchmark sets lie. [$DEMUR_DATA]",
    "checkpoint": "Where the checkpoint goes. [MODEL.checkpoint]",
    "resume": "Continue from the checkpoint.",
    "log": "A JSONL file of each epoch's metrics.",
    "tensorboard": "A folder for TensorBoard events.",
    "quiet": "No notes or progress.",
}


def with_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**options` one flag for each field of TrainOptions."""
    hints = typing.get_type_hints(TrainOptions)
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for field in fields(TrainOptions):
        kind: Any = (typing.get_args(hints[field.name]) or (hints[field.name],))[0]
        kind = str if typing.get_origin(kind) is tuple else kind
        option = typer.Option(help=_TRAINING_HELP[field.name], show_default=False)
        parameters.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, option],
            )
        )

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        command(**given)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
