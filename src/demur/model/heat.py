"""Where an image is anomalous."""

import numpy as np
from torch import Tensor, nn

from demur.calibration.dependence import effective_counts, rows_for_a_new_group
from demur.features.outputs import Outputs
from demur.scores.patches import PatchDistance


class HeatMaps(nn.Module):
    """Patch distances on one scale for all images: `usual` becomes 0, and `high` 1."""

    def __init__(self, patches: PatchDistance, usual: float, high: float) -> None:
        super().__init__()
        self.patches, self.usual, self.high = patches, usual, high

    @classmethod
    def scaled(
        cls, patches: PatchDistance, known: Tensor, groups: np.ndarray, false_alarm: float
    ) -> "HeatMaps":
        """From held-out known images' distances: only the false-alarm share of those have a
        place above 1. Their `groups` count as they do for a threshold."""
        values = known.flatten(1).cpu().numpy()
        usual, peaks = float(np.median(values)), values.max(axis=1)
        rows = rows_for_a_new_group(peaks, effective_counts(peaks, groups), false_alarm)
        high = float(np.quantile(peaks[rows], 1 - false_alarm, method="higher"))
        return cls(patches, usual, max(high, usual + 1e-6))

    def forward(self, outputs: Outputs) -> Tensor:
        return self.of(self.patches.distances(outputs))

    def of(self, distances: Tensor) -> Tensor:
        return (distances - self.usual) / (self.high - self.usual)
