"""Where an image is strange."""

import numpy as np
from torch import Tensor, nn

from demur.features.outputs import Outputs
from demur.scores.patches import PatchDistance


class HeatMaps(nn.Module):
    """Patch distances on one scale for all images: `calm` becomes 0, and `hot` 1."""

    def __init__(self, patches: PatchDistance, calm: float, hot: float) -> None:
        super().__init__()
        self.patches, self.calm, self.hot = patches, calm, hot

    @classmethod
    def scaled(cls, patches: PatchDistance, known: Tensor, false_alarm: float) -> "HeatMaps":
        """From held-out known images' distances: only the false-alarm share of those have a
        place above 1."""
        values = known.flatten(1).cpu().numpy()
        calm = float(np.median(values))
        hot = float(np.quantile(values.max(axis=1), 1 - false_alarm, method="higher"))
        return cls(patches, calm, max(hot, calm + 1e-6))

    def forward(self, outputs: Outputs) -> Tensor:
        return self.of(self.patches.distances(outputs))

    def of(self, distances: Tensor) -> Tensor:
        return (distances - self.calm) / (self.hot - self.calm)
