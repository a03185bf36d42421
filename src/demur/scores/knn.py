"""Distance to the nearest training images (Sun et al. 2022)."""

from torch import Tensor
from torch.nn.functional import normalize

from demur.features.outputs import Outputs
from demur.scores.detector import FAR_FROM_IMAGES, Detector


class NearestNeighbours(Detector):
    """The mean cosine distance to the 5 nearest training features."""

    reason = FAR_FROM_IMAGES
    neighbours = 5
    bank: Tensor

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.register_buffer("bank", self.placed(outputs))

    def placed(self, outputs: Outputs) -> Tensor:
        return outputs.unit_features

    def forward(self, outputs: Outputs) -> Tensor:
        points = self.placed(outputs)
        nearest = (points @ self.bank.T).topk(min(self.neighbours, len(self.bank)), dim=1).indices
        # Half the squared distance is 1 - cosine, without the cancellation.
        return (points[:, None] - self.bank[nearest]).square().sum(dim=2).mean(dim=1) / 2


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
