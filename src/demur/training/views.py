"""The random views of one training batch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from demur.augment import crop_flip, mixing
from demur.augment.batching import Operation, one_hot, one_of, to_float
from demur.augment.puzzle_mix import puzzle_mix
from demur.augment.puzzle_shuffle import PuzzleShuffle, Similarity, grids_for
from demur.augment.randaugment import augmix, colour_jitter, randaugment
from demur.augment.transforms import TRANSFORMS
from demur.base.errors import look_up
from demur.networks.network import Network
from demur.training.stage import Augmentation

_MIXERS = {"mixup": mixing.mixup, "cutmix": mixing.cutmix, "resizemix": mixing.resizemix}
_KINDS = "weak", "labelled", "strong", "turned", "shuffled", "augmix", "contrast", "outlier"
SHUFFLED_SHARE = 1 / 16
_COARSEST_GRID = 8


class TrainingBatch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    outliers: Tensor  # empty without outlier training


class Key(NamedTuple):
    """A kind of view, which of its independent draws, and which transform follows (0 is none)."""

    kind: str
    draw: int = 0
    transform: int = 0


class Targets(NamedTuple):
    """What a loss term knows of a batch of N images."""

    labels: Tensor  # (N,)
    soft: Tensor  # (N, classes), of the labelled view
    transform: Tensor  # which one each image of the turned view got
    shuffled: Tensor | None = None  # the soft labels of the shuffled view


@dataclass
class _Drawn:
    """One batch, and the views made of it so far."""

    images: Tensor
    outliers: Tensor
    targets: Targets
    views: dict[tuple[str, int], Tensor]


def _randaugment_and_cutout(images: Tensor, warps: bool) -> Tensor:
    return crop_flip.cutout(randaugment(images, warps=warps))


class ViewMaker:
    """docs/extending.md describes the kinds of view."""

    def __init__(
        self, settings: Augmentation, network: Network, similarity: Similarity | None = None
    ) -> None:
        self.settings, self.network, self.classes = settings, network, network.spec.classes
        self.transforms = [TRANSFORMS[name] for name in ("identity", *settings.transforms)]
        # The step may compile it.
        self.strengthen: Operation = lambda images: _randaugment_and_cutout(images, settings.warps)
        self.puzzle = None
        if settings.puzzle:
            grids = None if settings.puzzle_grid is None else [settings.puzzle_grid]
            label = similarity or settings.puzzle_label
            flips = settings.flips or settings.mirrors_tiles
            self.puzzle = PuzzleShuffle(
                self.classes, settings.puzzle, grids, label, settings.turns, flips
            )
        side = min(network.spec.size)
        fine = [grid for grid in grids_for(side) if grid >= min(side, _COARSEST_GRID)]
        self.shuffle_finely = PuzzleShuffle(
            max(2, self.classes), 1, fine, turns=settings.turns, flips=settings.flips
        )

    @staticmethod
    def count(kind: str, batch_size: int) -> int:
        """How many images a view holds."""
        return math.ceil(SHUFFLED_SHARE * batch_size) if kind == "shuffled" else batch_size

    def resolve(self, key: Key) -> Key:
        """An unchanged labelled view is the weak view, and is not run twice."""
        look_up("view", key.kind, dict.fromkeys(_KINDS))
        unchanged = self.puzzle is None and self.settings.augment in (None, "augmix")
        return Key("weak") if key.kind == "labelled" and unchanged else key

    @torch.no_grad()
    def __call__(self, batch: TrainingBatch, keys: Iterable[Key]) -> tuple[Tensor, Targets]:
        """All the views, one after another, as one batch."""
        targets = Targets(batch.labels, one_hot(batch.labels, self.classes), batch.labels)
        drawn = _Drawn(to_float(batch.pixels), batch.outliers, targets, {})
        views = [
            self.transforms[key.transform](self._view(drawn, key.kind, key.draw)) for key in keys
        ]
        joined = torch.cat([part.permute(0, 2, 3, 1) for part in views]).permute(0, 3, 1, 2)
        return joined, drawn.targets

    def _view(self, drawn: _Drawn, kind: str, draw: int = 0) -> Tensor:
        if (kind, draw) in drawn.views:
            return drawn.views[kind, draw]
        if kind == "labelled":
            result, soft = self._labelled(self._view(drawn, "weak"), drawn.targets.soft)
            drawn.targets = drawn.targets._replace(soft=soft)
        elif kind == "turned":
            result, which = one_of(self._view(drawn, "strong"), self.transforms)
            drawn.targets = drawn.targets._replace(transform=which)
        elif kind == "shuffled":
            rows = slice(self.count(kind, len(drawn.images)))
            weak, labels = self._view(drawn, "weak")[rows], drawn.targets.labels[rows]
            result, soft = self.shuffle_finely(weak, one_hot(labels, max(2, self.classes)))
            drawn.targets = drawn.targets._replace(shuffled=soft)
        elif kind == "augmix":
            result = augmix(self._view(drawn, "weak"), warps=self.settings.warps)
        elif kind == "strong":
            result = self.strengthen(self._weak(drawn.images))
        elif kind == "contrast":
            result = colour_jitter(self._flip(crop_flip.resized_crop(drawn.images, 0.08)))
        else:
            result = self._weak(to_float(drawn.outliers) if kind == "outlier" else drawn.images)
        return drawn.views.setdefault((kind, draw), result)

    def _flip(self, images: Tensor) -> Tensor:
        return crop_flip.flip(images) if self.settings.flips else images

    def _weak(self, images: Tensor) -> Tensor:
        crop = self.settings.crop
        if crop == "inception":
            return self._flip(crop_flip.resized_crop(images, self.settings.least_area))
        if crop is None:
            return self._flip(images)
        return crop_flip.padded_crop(images, crop == "reflect", self.settings.flips)

    def _labelled(self, images: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
        augment = self.settings.augment
        if augment == "cutout":  # 16 pixels for CIFAR-10 and 8 for CIFAR-100, as published
            images = crop_flip.cutout(images, 0.25 if self.classes >= 100 else 0.5)
        elif augment == "puzzle-mix":
            images, soft = puzzle_mix(images, soft, self._saliency(images, soft))
        elif augment in _MIXERS:
            images, soft = _MIXERS[augment](images, soft)
        return (images, soft) if self.puzzle is None else self.puzzle(images, soft)

    def _saliency(self, images: Tensor, soft: Tensor) -> Tensor:
        modes = {module: module.training for module in self.network.modules()}
        self.network.eval()
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            loss = cross_entropy(self.network(images).logits, soft, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, images)
        for module, mode in modes.items():
            module.training = mode
        return gradient.square().mean(dim=1, keepdim=True).sqrt().nan_to_num(0, 0, 0)
