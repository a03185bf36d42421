"""A trained model: it names an image's class or answers unknown."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.base.devices import choose_device, explaining_out_of_memory, use_bf16
from demur.base.errors import DemurError, UnreadableImageError, unknown_name
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.messages import warn
from demur.base.options import PRECISIONS
from demur.base.progress import progress
from demur.data.dataset import Dataset
from demur.data.sources import Data, open_inputs
from demur.data.streaming import Batch, decoded_batches
from demur.model import file
from demur.model.feature_cache import caches_for
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.runtime.verdicts import Prediction, RankedPrediction, predictions
from demur.scores import runner
from demur.scores.outputs import Needs
from demur.scores.registry import frozen_count


def _explaining_out_of_memory() -> AbstractContextManager[None]:
    return explaining_out_of_memory("Use --device cpu.", on_cpu="Free some memory.")


class Model:
    """What `train`, `wrap`, `calibrate` and `load` return.

    Wherever a method takes `inputs`, these are paths, PIL images, arrays, tensors, encoded bytes
    or any DATA: one, or a list of them. Arrays are HW, HWC or CHW, or a batch of those.
    """

    def __init__(self, parts: ModelState) -> None:
        self.parts = parts
        self.bf16 = False

    def __repr__(self) -> str:
        return (
            f"Model({len(self.classes)} classes, score={self.parts.score!r}, "
            f"false_alarm={self.false_alarm:g})"
        )

    @property
    def classes(self) -> list[str]:
        """The names, in the order of `predict_proba`'s columns."""
        return list(self.parts.classes)

    @property
    def false_alarm(self) -> float:
        """The share of known images that may be called unknown."""
        return self.parts.false_alarm

    @property
    def threshold(self) -> float | dict[str, float]:
        """Scores above it are unknown. After per-class calibration, one for each class."""
        found, per_class = self.parts.rule.thresholds, self.parts.calibration.per_class
        return dict(zip(self.classes, found, strict=True)) if per_class else found[0]

    @property
    def batch_size(self) -> int:
        """How many images it takes at once on its device."""
        return runner.batch_size_for(self.parts.networks, self.parts.detector.needs)

    def to(self, device: str | torch.device, precision: str | None = None) -> "Model":
        """Move the model, and set its arithmetic.

        By default a frozen DINOv2 or SigLIP computes in 8 bits on a CPU where that is faster, and
        all else in float32. `precision` may be float32, int8, bf16, or auto, which adds bf16 to
        the default where the processor has it.
        """
        chosen, networks = choose_device(device), self.parts.networks
        if precision not in (None, *PRECISIONS):
            raise unknown_name("precision", str(precision), PRECISIONS)
        for module in (*networks, self.parts.rule):
            module.to(chosen)
        for network in networks:
            network.set_precision(precision or "auto")
        in_eight_bits = any(network.runs_in_eight_bits for network in networks)
        if precision == "int8" and not in_eight_bits:
            warn("int8 needs a CPU and a transformer that was frozen in 8 bits; using float32.")
        self.bf16 = (
            precision in ("auto", "bf16") and not in_eight_bits and use_bf16(precision, chosen)
        )
        return self

    def predict(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        *,
        top: int | None = None,
        cache: bool = False,
    ) -> list[Prediction]:
        """One Prediction for each image, in order; an unreadable one gets its `error`.

        `false_alarm` replaces the model's rate. `top` lists that many of the likeliest classes.
        With `cache`, a frozen backbone's features are kept on disk and taken from there.
        """
        return list(self.stream(inputs, false_alarm, top=top, cache=cache))

    def stream(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        data_root: str | None = None,
        show_progress: bool = False,
        *,
        top: int | None = None,
        cache: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, holding only a few batches at a time."""
        if top is not None and not (isinstance(top, numbers.Integral) and top >= 1):
            raise DemurError(f"top must be a whole number of at least 1, not {top!r}.")
        judge = self.judge(false_alarm, cache)
        datasets: Iterable[Dataset] = open_inputs(inputs, data_root)
        shown: Any = nullcontext(lambda count: None)
        if show_progress:
            datasets = list(datasets)
            shown = progress("Predicting", sum(map(len, datasets)))
        with shown as advance:
            for batch in decoded_batches(datasets, self.parts.preprocess, self.batch_size):
                yield from self.answer(batch, judge, top)
                advance(len(batch.paths))

    def predict_proba(self, inputs: Data) -> np.ndarray:
        """Calibrated probabilities, (images, classes), of unknown images too."""
        judge = self.judge()
        return self._stacked(inputs, lambda pixels: judge(pixels).probabilities)

    def embed(self, inputs: Data) -> np.ndarray:
        """The features that the class head reads, (images, features), of the plain view. Those
        of several frozen backbones stand side by side."""

        networks = self.parts.networks
        needs = Needs.union([Needs(network=index) for index in range(frozen_count(networks) or 1)])

        def features(pixels: Tensor) -> Tensor:
            return runner.run(networks, pixels, needs, self.bf16).joined_features

        return self._stacked(inputs, features)

    def _stacked(self, inputs: Data, compute: Callable[[Tensor], Tensor]) -> np.ndarray:
        """A row for each image. An unreadable one is an error, since it would shift the rest."""
        preprocess, rows = self.parts.preprocess, []
        with torch.no_grad(), _explaining_out_of_memory():
            for batch in decoded_batches(open_inputs(inputs), preprocess, self.batch_size):
                for path, error in zip(batch.paths, batch.errors, strict=True):
                    if error:
                        raise UnreadableImageError(f"Cannot read {path}: {error}.")
                rows.append(compute(torch.from_numpy(batch.pixels)).cpu())
            if not rows:
                rows = [compute(torch.zeros(1, *preprocess.shape, dtype=torch.uint8))[:0].cpu()]
        return torch.cat(rows).numpy()

    def judge(self, false_alarm: float | None = None, cache: bool = False) -> Judge:
        """The model as one torch module: uint8 (N, height, width, 3) in, Verdicts out."""
        rule = self.parts.rule.at_rate(false_alarm, self.parts.classes)
        caches = caches_for(self.parts.networks, self.bf16) if cache else []
        return Judge(self.parts.networks, rule, self.bf16, caches)

    def answer(self, batch: Batch, judge: Judge, top: int | None = None) -> list[Prediction]:
        """The Predictions for one decoded batch."""
        inputs = list(zip(batch.paths, batch.errors, strict=True))
        answers: Iterator[Prediction] = iter([])
        if readable := [path for path, error in inputs if not error]:
            with torch.no_grad(), _explaining_out_of_memory():
                verdicts = judge(torch.from_numpy(batch.pixels)).numpy()
            answers = iter(predictions(readable, verdicts, self.parts.classes, top))
        row = Prediction if top is None else RankedPrediction
        return [row(path, error=error) if error else next(answers) for path, error in inputs]

    def save(self, path: PathLike) -> None:
        """Write one self-contained file. An earlier file there stays whole until this one is."""
        file.write(self.parts, path)

    @sparing_the_host()
    def export(self, path: PathLike, check_on: Data = None) -> dict[str, Any]:
        """Write one ONNX file, checked against PyTorch. Returns what the check found."""
        from demur.model.export import export

        return export(self.parts, path, check_on)

    def info(self) -> dict[str, Any]:
        """What `demur info --json` writes."""
        state = self.parts
        return {
            "format_version": state.format_version,
            "classes": self.classes,
            "backbone": state.networks[0].spec.backbone or "custom",
            "networks": [network.spec.as_dict() for network in state.networks],
            "preprocess": state.preprocess.as_dict(),
            "score": state.score,
            "views": len(runner.passes_for(state.detector.needs))
            // (frozen_count(state.networks) or 1),
            "adjustments": state.adjustments,
            "allowances": state.allowances,
            "temperature": state.temperature,
            "false_alarm": state.false_alarm,
            "threshold": self.threshold,
            "calibration_images": len(state.calibration.scores),
            "approximate": state.approximate,
            "confidence": state.calibration.confidence,
            **state.record,
        }


@sparing_the_host()
def load(
    path: PathLike,
    network: nn.Module | None = None,
    device: str | torch.device = "auto",
    precision: str | None = None,
) -> Model:
    """Open a model file; this runs no code from it and needs no network connection.

    `network` is for a model made by `wrap` around anything but a timm model: an instance of the
    same architecture. Its weights come from the file. `precision` is as for `Model.to`.
    """
    return Model(file.read(path, network)).to(device, precision)
