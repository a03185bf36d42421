"""A trained model: it names an image's class or answers unknown."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.base.devices import choose_device, explaining_out_of_memory, use_bf16
from demur.base.files import PathLike
from demur.base.progress import progress
from demur.data.dataset import Dataset
from demur.data.sources import Data, open_inputs
from demur.data.streaming import Batch, decoded_batches
from demur.model import file
from demur.model.parts import Judge, Parts
from demur.scores import runner


@dataclass(frozen=True)
class Prediction:
    """For an image that could not be read, only `path` and `error` are set."""

    path: str
    label: str | None = None  # None when unknown
    best_guess: str | None = None
    confidence: float | None = None
    score: float | None = None
    p_value: float | None = None
    unknown: bool | None = None
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Model:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.bf16 = False

    def __repr__(self) -> str:
        return (
            f"Model({len(self.classes)} classes, score={self.parts.score!r}, "
            f"false_alarm={self.false_alarm:g})"
        )

    @property
    def classes(self) -> list[str]:
        return list(self.parts.classes)

    @property
    def false_alarm(self) -> float:
        return self.parts.false_alarm

    @property
    def threshold(self) -> float | dict[str, float]:
        """Scores above it are unknown. After per-class calibration, one for each class."""
        found = self.parts.calibration.thresholds(self.false_alarm)
        per_class = self.parts.calibration.per_class
        return dict(zip(self.classes, found, strict=True)) if per_class else found[0]

    @property
    def batch_size(self) -> int:
        return runner.batch_size_for(self.parts.networks, self.parts.detector.needs)

    def to(self, device: str | torch.device, precision: str = "float32") -> "Model":
        """Move the model. `precision` bf16 or auto uses bf16 where the processor has it."""
        chosen = choose_device(device)
        for module in (*self.parts.networks, self.parts.detector, self.parts.calibration):
            module.to(chosen)
        self.bf16 = use_bf16(precision, chosen)
        return self

    def predict(self, inputs: Data, false_alarm: float | None = None) -> list[Prediction]:
        """One Prediction for each image, in order. `inputs` are paths, PIL images, arrays,
        tensors, encoded bytes or any DATA: one, or a list of them."""
        return list(self.stream(inputs, false_alarm))

    def stream(
        self,
        inputs: Data,
        false_alarm: float | None = None,
        data_root: str | None = None,
        show_progress: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, holding only a few batches at a time."""
        judge = self.judge(false_alarm)
        datasets: Iterable[Dataset] = open_inputs(inputs, data_root)
        total = 0
        if show_progress:
            datasets = list(datasets)
            total = sum(map(len, datasets))
        with (
            progress("Predicting", total)
            if show_progress
            else nullcontext(lambda count: None) as advance
        ):
            for batch in decoded_batches(datasets, self.parts.preprocess, self.batch_size):
                yield from self.answer(batch, judge)
                advance(len(batch.paths))

    def judge(self, false_alarm: float | None = None) -> Judge:
        return Judge(
            self.parts, self.false_alarm if false_alarm is None else false_alarm, self.bf16
        )

    def answer(self, batch: Batch, judge: Judge) -> list[Prediction]:
        rows = iter(self._rows(batch.pixels, judge) if len(batch.pixels) else [])
        return [
            Prediction(path, error=error) if error else Prediction(path, *next(rows))
            for path, error in zip(batch.paths, batch.errors, strict=True)
        ]

    def _rows(self, pixels: np.ndarray, judge: Judge) -> list[tuple[Any, ...]]:
        with torch.no_grad(), explaining_out_of_memory("Use --device cpu."):
            verdicts = judge(torch.from_numpy(pixels))
        columns = (*verdicts.probabilities.max(dim=1), *verdicts[1:])
        rows = []
        for sure, guess, score, p, unknown in zip(*(c.tolist() for c in columns), strict=True):
            name, sure = self.parts.classes[guess], sure if math.isfinite(sure) else 0.0
            rows.append((None if unknown else name, name, sure, score, p, unknown))
        return rows

    def save(self, path: PathLike) -> None:
        """Write one self-contained file. An earlier file there stays whole until this one is."""
        file.write(self.parts, path)

    def export(self, path: PathLike, check_on: Data = None) -> dict[str, Any]:
        """Write one ONNX file, checked against PyTorch. Returns what the check found."""
        from demur.model.export import export

        return export(self.parts, path, check_on)

    def info(self) -> dict[str, Any]:
        parts = self.parts
        return {
            "format_version": file.FORMAT_VERSION,
            "classes": self.classes,
            "backbone": parts.networks[0].spec.backbone or "custom",
            "networks": [network.spec.as_dict() for network in parts.networks],
            "preprocess": parts.preprocess.as_dict(),
            "score": parts.score,
            "views": len(runner.passes_for(parts.detector.needs)),
            "temperature": parts.temperature,
            "false_alarm": parts.false_alarm,
            "threshold": self.threshold,
            "calibration_images": len(parts.calibration.scores),
            "approximate": parts.approximate,
            "confidence": parts.calibration.confidence,
            **parts.record,
        }


def load(
    path: PathLike,
    network: nn.Module | None = None,
    device: str | torch.device = "auto",
    precision: str = "float32",
) -> Model:
    """Open a model file; this runs no code from it and needs no network connection.

    `network` is for a model made by `wrap` around anything but a timm model: an instance of the
    same architecture. Its weights come from the file.
    """
    return Model(file.read(path, network)).to(device, precision)
