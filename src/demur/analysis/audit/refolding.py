"""Cross-fitting a finished model's features, in folds of any order."""

from dataclasses import replace
from functools import cached_property

from demur.calibration import splits
from demur.features.outputs import Needs, Outputs
from demur.fitting.cross_fit import CrossFit, fit_heads
from demur.fitting.detectors import cross_fit_on
from demur.fitting.strategy import FitResult
from demur.scores.registry import preset


class Refolder:
    """With the model's own score if it was cross-fitted, and else a distance on its features.
    Each order is fitted once, and the one that training used not again."""

    def __init__(self, whole: FitResult) -> None:
        self.whole, self.images = whole, whole.inputs.images
        self.done: dict[bool, CrossFit] = {}
        if whole.fitted.cross_fit is not None:
            self.done[whole.inputs.options.folds == "ordered"] = whole.fitted.cross_fit

    def cross_fit(self, in_file_order: bool) -> CrossFit:
        if in_file_order not in self.done:
            self.done[in_file_order] = self._fit("ordered" if in_file_order else "random")
        return self.done[in_file_order]

    def _fit(self, order: str) -> CrossFit:
        extractor, fitted, inputs = self.whole.extractor, self.whole.fitted, self.whole.inputs
        if fitted.cross_fit is not None:
            options = replace(inputs.options, folds=order)
            scores = [fitted.rule.detector.spec]
            return cross_fit_on(
                extractor, scores, fitted.views, self.images, options, inputs.outliers
            )
        labels = extractor.labels(self.images.labels)
        folds = splits.folds(self.images, order, inputs.options.seed)
        heads = fit_heads(self._features, labels, len(inputs.classes))
        return CrossFit(self._features, labels, folds, [preset("mahalanobis")], fitted.views, heads)

    @cached_property
    def _features(self) -> Outputs:
        outputs = self.whole.extractor.all(self.images, Needs(), "Extracting features")
        return Outputs.of(outputs.logits, outputs.unit_features)
