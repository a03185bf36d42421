"""Distance to the nearest training images (Sun et al. 2022)."""

from torch import Tensor
from torch.nn.functional import normalize

from demur.scores.detector import Detector
from demur.scores.outputs import Outputs


class NearestNeighbours(Detector):
    """The mean cosine distance to the 5 nearest training features."""

    neighbours = 5
    bank: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.register_buffer("bank", self.placed(outputs))

    def placed(self, outputs: Outputs) -> Tensor:
        return outputs.unit_features

    def forward(self, outputs: Outputs) -> Tensor:
        similarity = self.placed(outputs) @ self.bank.T
        return 1 - similarity.topk(min(self.neighbours, len(self.bank)), dim=1).values.mean(dim=1)


class CentredNeighbour(NearestNeighbours):
    """The cosine distance to the nearest training feature, seen from the features' mean.

    Pretrained features of one photo set share a large common part, which centring removes.
    """

    neighbours = 1
    centre: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.register_buffer("centre", outputs.unit_features.mean(dim=0))
        super().fit(outputs, labels)

    def placed(self, outputs: Outputs) -> Tensor:
        return normalize(outputs.unit_features - self.centre)
