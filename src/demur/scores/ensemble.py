"""A ScoreSpec at work: its detectors, each on its scale, weighted and added."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from demur.augment.fixed_views import PLAIN, View
from demur.features.outputs import Needs, Outputs
from demur.networks.network import Classifier
from demur.scores.detector import Detector, TestViews
from demur.scores.readouts import CorruptedViews, ReadoutMeasure, Readouts
from demur.scores.scales import SCALES, Scale
from demur.scores.spec import ScoreSpec


class Ensemble(Detector):
    """Every model's detector. `raw` values are (images, terms), in the order of `spec.terms`."""

    def __init__(self, spec: ScoreSpec, detectors: Sequence[Detector], views: TestViews) -> None:
        super().__init__(views)
        self.spec = spec
        self.readouts = Readouts(spec.readouts) if spec.readouts else None
        self.terms = cast(Sequence[Detector], nn.ModuleList(detectors))
        scales = (SCALES[term.scale]() for term in spec.terms)
        self.scales = cast(Sequence[Scale], nn.ModuleList(scales))
        for detector in detectors if spec.averages_views else ():
            if detector.needs.views == (PLAIN,):
                detector.needs = replace(detector.needs, views=views.shifted)

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return self._needs("needs")

    @property
    def fit_needs(self) -> Needs:  # type: ignore[override]
        return self._needs("fit_needs")

    @property
    def tune_needs(self) -> Needs:
        return self._needs("tune_needs")

    @property
    def fits(self) -> bool:
        return any(detector.fits for detector in self.terms)

    @property
    def learns(self) -> bool:
        is_scaled = any(term.scale != "raw" for term in self.spec.terms)
        return is_scaled or any(detector.fits or detector.tunes for detector in self.terms)

    @property
    def can_cross_fit(self) -> bool:
        return self.needs.features_suffice and not any(detector.tunes for detector in self.terms)

    def obstacle(self, networks: Sequence[Classifier]) -> str | None:
        if sum(network.spec.frozen for network in networks) > 1 and not self.can_cross_fit:
            return "reads more than the last features, so it takes only one backbone"
        for term, detector in zip(self.spec.terms, self.terms, strict=True):
            if not (own := networks[term.network or 0 :]):
                return "needs the two networks of --recipe best"
            if found := detector.obstacle(own):
                return found
        return None

    def fit(
        self, outputs: Outputs, labels: Tensor, corrupted: CorruptedViews | None = None
    ) -> None:
        if self.readouts is not None:
            outputs = self.readouts.fit(outputs, labels, corrupted)
        for detector, own in self._shares(outputs):
            detector.fit(own.select(detector.fit_needs), labels)

    def observe(self, outputs: Outputs, labels: Tensor) -> None:
        for detector, own in self._shares(outputs):
            if detector.fits:
                detector.observe(own.select(detector.fit_needs).pruned(), labels)

    def finish(self) -> None:
        for detector in self.terms:
            if detector.fits:
                detector.finish()

    def fit_outliers(self, outputs: Outputs) -> None:
        if self.readouts is not None:
            self.readouts.fit_outliers(outputs)
        for detector, own in self._shares(self.read(outputs)):
            detector.fit_outliers(own.select(detector.fit_needs))

    def tune(self, outputs: Outputs) -> None:
        for detector, own in self._shares(outputs):
            detector.tune(own.select(detector.tune_needs))
        self.set_scales(self.raw(outputs))

    def restore(self, state: dict[str, Tensor]) -> None:
        for index, detector in enumerate(self.terms):
            prefix = f"terms.{index}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            detector.restore(own)
        super().restore({k: v for k, v in state.items() if not k.startswith("terms.")})

    def read(self, outputs: Outputs) -> Outputs:
        """What the terms see."""
        return outputs if self.readouts is None else self.readouts(outputs)

    def features(self, outputs: Outputs) -> Tensor:
        """As `read(outputs).joined_features`, without measuring them."""
        if self.readouts is None:
            return outputs.joined_features
        return torch.cat(self.readouts.vectors(outputs), dim=1)

    def raw(self, outputs: Outputs) -> Tensor:
        return self.raw_and_logits(outputs)[0]

    def raw_and_logits(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        seen = self.read(outputs)
        raw = torch.stack([detector.score(own) for detector, own in self._shares(seen)], dim=1)
        return raw, self._logits(seen)

    def set_scales(self, raw: Tensor) -> None:
        for scale, known in zip(self.scales, raw.unbind(dim=1), strict=True):
            scale.fit(known)

    def contributions(self, raw: Tensor) -> Tensor:
        """(images, terms): what each adds to the score."""
        each = zip(self.spec.terms, self.scales, raw.unbind(dim=1), strict=True)
        return torch.stack([term.weight * scale(values) for term, scale, values in each], dim=1)

    def combine(self, raw: Tensor) -> Tensor:
        return self.contributions(raw).sum(dim=1) + self.spec.offset

    def forward(self, outputs: Outputs) -> Tensor:
        return self.combine(self.raw(outputs))

    def _logits(self, outputs: Outputs) -> Tensor:
        """(images, classes): the mean over the networks, each in the views of its first term."""
        views: dict[int, tuple[View, ...]] = {}
        for term, detector in zip(self.spec.terms, self.terms, strict=True):
            if detector.needs.views:
                views.setdefault(term.network or 0, detector.needs.views)
        each = [outputs.select(Needs(own, network=index)).logits for index, own in views.items()]
        return torch.stack(each).mean(dim=0)

    def description(self, outputs: Outputs) -> Tensor:
        return self.terms[0].description(outputs)

    def reasons(self, outputs: Outputs) -> np.ndarray:
        """For each image, in words, what adds most to its score."""
        words, index = np.unique(list(map(self._reason, self.terms)), return_inverse=True)
        added = self.contributions(self.raw(outputs)).cpu().numpy()
        is_raising = np.array([term.weight > 0 for term in self.spec.terms])
        sums = np.full((len(added), len(words)), -np.inf)
        for number in np.unique(index[is_raising]):
            sums[:, number] = added[:, index == number].sum(axis=1)
        return words.astype(object)[sums.argmax(axis=1)]

    def _reason(self, detector: Detector) -> str:
        if isinstance(detector, ReadoutMeasure) and self.readouts is not None:
            return self.readouts.each[detector.readout].reason
        return detector.reason

    def _shares(self, outputs: Outputs) -> Iterator[tuple[Detector, Outputs]]:
        for term, detector in zip(self.spec.terms, self.terms, strict=True):
            yield detector, outputs if term.network is None else outputs.of_network(term.network)

    def _needs(self, kind: str) -> Needs:
        if self.readouts is not None:
            return self.readouts.needs
        parts = []
        for term, detector in zip(self.spec.terms, self.terms, strict=True):
            own = getattr(detector, kind).flat()
            parts += [
                replace(one, network=one.network + (term.network or 0), parts=()) for one in own
            ]
        return Needs(views=parts[0].views, parts=tuple(parts))
