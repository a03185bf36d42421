"""What every way to a model takes and gives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from demur.base.messages import warn
from demur.base.text import listing
from demur.calibration.class_offsets import is_rare
from demur.calibration.conformal import images_needed
from demur.calibration.splits import HeldOutSplit, Split
from demur.datasets.store import DecodedImages
from demur.fitting.detectors import FittedDetector
from demur.fitting.features import Extractor
from demur.fitting.inputs import TrainingInputs
from demur.fitting.kept_features import bounded, kept_features
from demur.fitting.reference_set import examples_of, held_out_of, pictures_of
from demur.fitting.threshold import too_few
from demur.metrics.records import known_figures
from demur.model.heat import HeatMaps
from demur.model.model import Model
from demur.model.seen import OUTLIER, SeenImages
from demur.model.sources import weights_licence
from demur.model.state import ModelState
from demur.model.training_features import HELD_OUT, TrainingFeatures
from demur.runtime.verdicts import Verdicts


class Strategy(Protocol):
    refits_quickly: bool  # whether another fit on some of the same images costs only seconds

    def fit(self, inputs: TrainingInputs) -> "FitResult": ...


@dataclass(frozen=True, eq=False)
class FitResult:
    """A model, with what the audit and the report need to know of how it was made."""

    inputs: TrainingInputs
    extractor: Extractor
    split: Split
    fitted: FittedDetector
    description: dict[str, Any]  # for the model's record
    heat: HeatMaps | None = None
    patches: TrainingFeatures | None = None  # of the images in the bank of `heat`
    strays: Sequence[DecodedImages] = ()  # each one image that was left out as not good

    @cached_property
    def held_out(self) -> Verdicts[np.ndarray]:
        """The verdicts on `split.calibrate`."""
        return self.fitted.rule.decide(self.fitted.held_out)

    @property
    def out_of_fold(self) -> Verdicts[np.ndarray]:
        """The verdicts on `split.fit`, each by the fold model that left it out."""
        assert self.fitted.out_of_fold is not None
        return self.fitted.rule.decide(self.fitted.out_of_fold)

    @property
    def is_approximate(self) -> bool:
        return not self.split.is_exact

    @property
    def keeps_features(self) -> bool:
        return self.fitted.cross_fit is not None and bool(self.extractor.memories)

    @cached_property
    def model(self) -> Model:
        fit, held, options = self.split.fit, self.split.calibrate, self.inputs.options
        self.fitted.rule.calibration.check(options.false_alarm, self.inputs.classes)
        examples = examples_of(fit, partial(self.describe, fit))
        if options.pictures:
            examples = replace(examples, pictures=pictures_of(fit, self.inputs.preprocess))
        state = ModelState(
            self.extractor.networks,
            self.inputs.classes,
            self.inputs.preprocess,
            self.fitted.views,
            self.inputs.promises.added_to(self.fitted.rule, self.held_out, held),
            self.is_approximate,
            SeenImages.of(fit, outliers=self.inputs.outliers),
            SeenImages.of(*self.split.held_out),
            self.record(),
            is_private=not options.pictures,
            held_out=held_out_of(held, self.held_out, partial(self.describe, held)),
            examples=examples,
            heat=self.heat,
            training_patches=self.patches,
        )
        return Model(replace(state, training_features=self._training_features(state)))

    def _training_features(self, state: ModelState) -> TrainingFeatures | None:
        if not self.keeps_features:
            return None
        fit, outliers = self.split.fit, self.inputs.outliers
        keep = partial(kept_features, state, self.extractor)
        tables = [keep(fit, fit.labels, verdicts=self.out_of_fold)]
        tables += [keep(held, held.labels, HELD_OUT) for held in self.split.held_out]
        tables += [keep(outliers, np.full(len(outliers), OUTLIER))] if outliers else []
        return bounded(state, *tables)

    def describe(self, images: DecodedImages, rows: np.ndarray) -> Tensor:
        """What `review` compares these rows of the fitted or held-out images by."""
        return self.extractor.descriptions(self.fitted.rule.detector, images.subset(rows))

    @property
    def too_few(self) -> list[str]:
        return too_few(self.split.calibrate, self.inputs.options.false_alarm)

    def warn_of_rare_classes(self) -> None:
        classes, rate = self.inputs.classes, self.inputs.options.false_alarm
        rare = {
            classes[label]
            for label in np.flatnonzero(is_rare(np.bincount(self.inputs.images.labels)))
        }
        if named := [name for name in self.too_few if name in rare]:
            warn(
                f"Too few images of {listing(named)} to hold the false-alarm rate within such a "
                f"class: {images_needed(rate)} must calibrate. They may often be called unknown."
            )

    def judge(self, images: DecodedImages) -> Verdicts[np.ndarray]:
        return self.extractor.verdicts(self.fitted.rule, images.at(self.inputs.preprocess))

    def judge_like_held_out(
        self, images: DecodedImages, rows: np.ndarray | None = None
    ) -> Verdicts[np.ndarray]:
        """Under cross-fitting, by the fold models that judged the held-out images at `rows`, or
        else at rows spread over them. The final model has seen more, and scores all lower."""
        rule, cross_fit = self.fitted.rule, self.fitted.cross_fit
        if cross_fit is None or not self.is_approximate:
            return self.judge(images)
        if rows is None:
            rows = np.linspace(0, len(self.split.calibrate) - 1, len(images)).astype(int)
        outputs = self.extractor.all(images, rule.detector.needs, images.dataset.name)
        return rule.decide(cross_fit.score_versions(self.fitted.score, outputs, rows))

    def record(self) -> dict[str, Any]:
        split, figures = self.split, known_figures(self.held_out, self.split.calibrate.labels)
        tuned = len(split.tune) if isinstance(split, HeldOutSplit) else 0
        return {
            **self.description,
            "weights_licence": weights_licence(self.description),
            "data": self.inputs.origin,
            "images": {
                "fit": len(split.fit),
                "tune": tuned,
                "calibrate": len(split.calibrate),
                "held_out": sum(map(len, split.held_out)),
                "skipped": len(self.inputs.skipped),
            },
            "near_copies": self.inputs.near_copies,
            "too_few": self.too_few,
            "accuracy": figures["accuracy"],
            "ece": figures["ece"],
            "seconds": round(time.monotonic() - self.inputs.started, 1),
            "options": self.inputs.options.as_dict(without=("output",)),
        }
