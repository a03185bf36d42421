"""What worn views and known rejects add to a score on frozen features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews
from demur.scores.fused import NormalRank

WEAR, OUTLIERS = "wear", "rejects"
_RANKED_OUTLIERS = "outliers"  # in stored files only: likeness counts by its normal rank
OUTLIER_LABEL = -1
MOST_FORGIVEN = 3  # standard deviations of known images' scores
_MOST_IN_KERNEL = 1000  # known images; and as many outliers
_KERNEL_RIDGE = 0.03
# Likeness counts only past both a fixed level and that of most known images. Outliers that
# resemble none of them, or many, then spend few of the false alarms that catch other unknowns.
_LEAST_LIKENESS, _KNOWN_SHARE_BELOW = 0.1, 0.95
_LIKENESS_WEIGHT = 15  # standard deviations of known images' scores


class WearEstimate(nn.Module):
    """How much blur, dim light, noise or compression has raised an image's score.

    The consistency paper asks a network to answer alike for two views of an image. This asks it
    of the score, in closed form: a ridge regression from the features to the rise.
    """

    weight: Tensor
    bias: Tensor
    most: Tensor

    def reset(self, features: Tensor) -> None:
        self.register_buffer("weight", features.new_zeros(features.shape[1]))
        self.register_buffer("bias", features.new_zeros(()))
        self.register_buffer("most", features.new_zeros(()))

    def fit(self, clean: Tensor, worn: Tensor, rise: Tensor, most: Tensor) -> None:
        """No more than `most` is ever forgiven, so that wear cannot excuse a foreign image."""
        self.most, rise = most, rise.clamp(-most, most)
        points, targets = torch.cat([clean, worn]), torch.cat([torch.zeros_like(rise), rise])
        centre, level = points.mean(dim=0), targets.mean()
        gram = (points - centre) @ (points - centre).T
        gram.diagonal().add_(gram.diagonal().mean().clamp(min=1e-12))
        self.weight = (points - centre).T @ torch.linalg.solve(gram, targets - level)
        self.bias = level - centre @ self.weight

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.weight + self.bias).relu().minimum(self.most)


class OutlierLikeness(nn.Module):
    """Kernel ridge regression: about 1 near an outlier of any kind, 0 near a known image."""

    centre: Tensor
    bank: Tensor
    weights: Tensor

    def fit(self, known: Tensor, outliers: Tensor) -> None:
        known, outliers = (rows[:: -(-len(rows) // _MOST_IN_KERNEL)] for rows in (known, outliers))
        self.register_buffer("centre", known.mean(dim=0))
        self.register_buffer("bank", normalize(torch.cat([known, outliers]) - self.centre))
        kernel = (self.bank @ self.bank.T - 1).exp()
        kernel.diagonal().add_(_KERNEL_RIDGE)
        is_outlier = torch.arange(len(kernel), device=kernel.device) >= len(known)
        self.register_buffer("weights", torch.linalg.solve(kernel, is_outlier.float()))

    def forward(self, features: Tensor) -> Tensor:
        return (normalize(features - self.centre) @ self.bank.T - 1).exp() @ self.weights


class Adjusted(Detector):
    """The score, less what wear added to it, plus any marked likeness to the outliers.

    Its raw parts are the score's own, then the wear estimate, then the likeness.
    """

    spread: Tensor
    usual_likeness: Tensor

    def __init__(self, setup: TestViews, inner: Detector, adjustments: Sequence[str]) -> None:
        super().__init__(setup)
        self.inner, self.adjustments = inner, tuple(adjustments)
        self.has_outliers = not {OUTLIERS, _RANKED_OUTLIERS}.isdisjoint(adjustments)
        self.wear, self.likeness, self.rank = WearEstimate(), OutlierLikeness(), NormalRank()
        networks = sorted({part.network for part in inner.needs.flat()})
        plain = [Needs(network=index) for index in networks]
        self.needs = Needs(views=inner.needs.views, parts=(inner.needs, *plain))
        self.fit_needs = Needs.union([inner.fit_needs, *plain])

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        return self.inner.obstacle(networks)

    def fit(self, outputs: Outputs, labels: Tensor) -> None:
        features, is_known = outputs.joined_features, labels != OUTLIER_LABEL
        self.inner.fit(outputs.rows(is_known).select(self.inner.fit_needs), labels[is_known])
        self.wear.reset(features)
        if self.has_outliers:
            self.inner.fit_outliers(outputs.rows(~is_known).select(self.inner.fit_needs))
            self.likeness.fit(features[is_known], features[~is_known])

    def logits(self, outputs: Outputs) -> Tensor:
        return self.inner.logits(outputs)

    def raw(self, outputs: Outputs) -> Tensor:
        features = outputs.joined_features
        wear = self.wear(features)
        likeness = self.likeness(features) if self.has_outliers else wear * 0
        return torch.cat([self.inner.raw(outputs), wear[:, None], likeness[:, None]], dim=1)

    def set_scales(self, raw: Tensor) -> None:
        self.inner.set_scales(raw[:, :-2])
        self.register_buffer("spread", self.unadjusted(raw).std().nan_to_num())
        if self.has_outliers:
            usual = raw[:, -1].nanquantile(_KNOWN_SHARE_BELOW).clamp(min=_LEAST_LIKENESS)
            self.register_buffer("usual_likeness", usual)

    def unadjusted(self, raw: Tensor) -> Tensor:
        return self.inner.combine(raw[:, :-2])

    def rejection(self, raw: Tensor) -> Tensor:
        """What likeness to the outliers adds."""
        if not self.has_outliers:
            return torch.zeros_like(raw[:, -1])
        if _RANKED_OUTLIERS in self.adjustments:
            return 2 * self.spread * (self.rank(raw[:, -1]) - 1.5).relu()
        return _LIKENESS_WEIGHT * self.spread * (raw[:, -1] - self.usual_likeness).relu()

    def combine(self, raw: Tensor) -> Tensor:
        return self.unadjusted(raw) - raw[:, -2] + self.rejection(raw)

    def forward(self, outputs: Outputs) -> Tensor:
        return self.combine(self.raw(outputs))
