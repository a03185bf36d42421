"""What every detector is."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from demur.augment.fixed_views import View, random_views, shifted_views
from demur.augment.transforms import ROTATIONS
from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier


@dataclass(frozen=True)
class TestViews:
    """The test-time views of one model, from which each detector takes its own."""

    __test__ = False  # for pytest, which goes by the name

    shifted: tuple[View, ...]
    random: tuple[View, ...]
    transforms: tuple[str, ...]

    @classmethod
    def of(
        cls,
        size: tuple[int, int],
        flips: bool = True,
        reflect: bool = True,
        count: int | None = None,
        transforms: tuple[str, ...] = ROTATIONS,
    ) -> "TestViews":
        drawn = random_views(*size, count or 4, flips, reflect)
        shifted = (*shifted_views(*size, flips), *drawn)[:count] if count else None
        return cls(shifted or shifted_views(*size, flips), drawn, transforms)

    def turns(self, mirror: bool = False) -> tuple[View, ...]:
        return tuple(View(mirror=mirror, transform=name) for name in ("identity", *self.transforms))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TestViews":
        shifted, drawn = (tuple(View(**v) for v in stored[key]) for key in ("shifted", "random"))
        return cls(shifted, drawn, tuple(stored["transforms"]))


class Detector(nn.Module):
    """Turns Outputs into one score for each image. Its state is its buffers.

    Set `needs`, write `forward`, and write `fit` (training images) or `tune` (held-out known
    images) if it learns anything. The class that a model names comes from `needs.views`.
    """

    needs = Needs()
    fit_needs = Needs()  # training images are many, so they are seen in the plain view alone
    required_head: str | None = None  # "linear", "cosine" or the name of an extra head
    reason = "its score is high"  # why an image is unknown, where this adds most to its score

    def __init__(self, views: TestViews) -> None:
        super().__init__()
        self._batches: list[tuple[Outputs, Tensor]] = []

    def forward(self, outputs: Outputs) -> Tensor:
        """One score for each image, (N,); higher is more unknown."""
        raise NotImplementedError

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        """Learn from N training images. `labels`, (N,), are positions in the model's classes."""

    def fit_outliers(self, outputs: Outputs) -> None:
        """After `fit`, learn from the examples of things to refuse, if a frozen model has any."""

    def tune(self, outputs: Outputs) -> None:
        """Set scales from known images that neither the network nor `fit` has seen."""

    def observe(self, outputs: Outputs, labels: Tensor) -> None:
        """One batch of training images. Override, with `finish`, to fit in bounded memory."""
        self._batches.append((outputs, labels))

    def finish(self) -> None:
        outputs, labels = zip(*self._batches, strict=True)
        self._batches = []
        self.fit(Outputs.cat(outputs), torch.cat(labels))

    @property
    def tune_needs(self) -> Needs:
        return self.needs

    @property
    def fits(self) -> bool:
        kind = type(self)
        return kind.fit is not Detector.fit or kind.observe is not Detector.observe

    @property
    def tunes(self) -> bool:
        return type(self).tune is not Detector.tune

    def score(self, outputs: Outputs) -> Tensor:
        return self(outputs.select(self.needs))

    def description(self, outputs: Outputs) -> Tensor:
        """(N, features): what makes two images of one kind, for `review` and the reports."""
        return torch.cat(
            [outputs.select(part).unit_features for part in outputs.needs.parts], dim=1
        )

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        """Why these networks cannot give this score, if they cannot."""
        network, head = networks[self.needs.network], self.required_head
        if self.needs.layers and not network.stages():
            return "needs a network with convolutional stages or blocks"
        if head == "linear" and network.linear_head() is None:
            return "needs a linear class head"
        if head == "cosine" and network.spec.head == "linear":
            return "needs --head scaled-cosine or --head g-odin"
        if head in _TRAINED_BY and head not in network.spec.extra_heads:
            return f"needs the {head} head of --recipe {_TRAINED_BY[head]}"
        return None

    def restore(self, state: dict[str, Tensor]) -> None:
        for path, value in state.items():
            owner, _, name = path.rpartition(".")
            self.get_submodule(owner).register_buffer(name, value)


FAR_FROM_IMAGES = "it is far from every training image"
FAR_FROM_CLASSES = "it is far from the typical image of every class"
WEAK_EVIDENCE = "it shows little of what marks out any class"
TORN = "the model is torn between classes"
ODD_TEXTURE = "its textures and colours are unlike the training images'"
ODD_POSE = "the model cannot tell what it is or which way up"
_TRAINED_BY = {"rotation": "consistency-rotation", "joint": "csi"}
