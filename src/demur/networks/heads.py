"""Heads that turn features into logits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

PROJECTION_SIZE = 128


class CosineHead(nn.Module):
    """Cosines to the class weights, times a scale learned from the features.

    With u = BN(v.f + b), Scaled Cosine (Techapanurak et al. 2020) multiplies by exp(u), and
    G-ODIN (Hsu et al. 2020) divides by sigmoid(u).
    """

    def __init__(self, features: int, classes: int, divides: bool) -> None:
        super().__init__()
        self.class_weights = nn.Parameter(nn.init.kaiming_normal_(torch.empty(classes, features)))
        self.scale = nn.Sequential(nn.Linear(features, 1), nn.BatchNorm1d(1))
        self.divides = divides

    def cosines(self, features: Tensor) -> Tensor:
        return normalize(features) @ normalize(self.class_weights).T

    def forward(self, features: Tensor) -> Tensor:
        scale = self.scale(features).clamp(-20, 20)  # a far-off image must not overflow it
        return self.cosines(features) * (1 / scale.sigmoid() if self.divides else scale.exp())


def class_head(kind: str, features: int, classes: int) -> nn.Module:
    if kind == "linear":
        return nn.Linear(features, classes)
    return CosineHead(features, classes, divides=kind == "g-odin")


def extra_head(name: str, features: int, classes: int, transforms: int) -> nn.Module:
    """`transforms` counts the identity too."""
    if name == "projection":
        return nn.Sequential(
            nn.Linear(features, features), nn.ReLU(), nn.Linear(features, PROJECTION_SIZE)
        )
    return nn.Linear(features, {"rotation": transforms, "joint": transforms * classes}[name])
