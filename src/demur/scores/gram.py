"""Gram matrices (Sastry and Oore 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import ODD_TEXTURE, Detector, TestViews


class Gram(Detector):
    """How far each layer's Gram row sums overshoot the range that the training images of the
    predicted class span, relative to the bound. Layers are divided by their mean on held-out
    known images, and added."""

    reason = ODD_TEXTURE
    lowest: Tensor
    highest: Tensor
    usual: Tensor

    def __init__(self, views: TestViews, orders: int = 10) -> None:
        super().__init__(views)
        self.needs = self.fit_needs = Needs(gram_orders=orders)

    def observe(self, outputs: Outputs, labels: Tensor) -> None:
        rows = torch.cat([layer.flatten(1) for layer in outputs.grams], dim=1)
        if not hasattr(self, "lowest"):
            shape = outputs.logits.shape[1], rows.shape[1]
            self.register_buffer("lowest", rows.new_full(shape, torch.inf))
            self.register_buffer("highest", rows.new_full(shape, -torch.inf))
        index = outputs.logits.argmax(dim=1, keepdim=True).expand_as(rows)
        self.lowest.scatter_reduce_(0, index, rows, "amin")
        self.highest.scatter_reduce_(0, index, rows, "amax")

    def finish(self) -> None:
        # A class that was never predicted gets the range of all the others.
        self.lowest = torch.where(self.lowest.isinf(), self.lowest.amin(dim=0), self.lowest)
        self.highest = torch.where(self.highest.isinf(), self.highest.amax(dim=0), self.highest)

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.observe(outputs, labels)
        self.finish()

    def tune(self, outputs: Outputs) -> None:
        found = self.deviations(outputs)
        # One more image, of deviation 1, keeps a layer that hardly overshoots from magnifying
        # rounding.
        self.register_buffer("usual", (found.sum(dim=0) + 1) / (len(found) + 1))

    def deviations(self, outputs: Outputs) -> Tensor:
        """Images x layers."""
        layers = [layer.flatten(1) for layer in outputs.grams]
        rows, guess = torch.cat(layers, dim=1), outputs.logits.argmax(dim=1)
        low, high = self.lowest[guess], self.highest[guess]
        over = (low - rows).relu() / (low.abs() + 1e-6) + (rows - high).relu() / (high.abs() + 1e-6)
        parts = over.split([layer.shape[1] for layer in layers], dim=1)
        return torch.stack([part.sum(dim=1) for part in parts], dim=1)

    def forward(self, outputs: Outputs) -> Tensor:
        return (self.deviations(outputs) / self.usual).sum(dim=1)

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        convolves = any(isinstance(module, nn.Conv2d) for module in networks[0].modules())
        return None if convolves else "needs a network with convolutions"
