"""A trained model: it names an image's class or answers unknown."""

from contextlib import AbstractContextManager
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from demur.base.devices import choose_device, explaining_out_of_memory, use_bf16
from demur.base.errors import DemurError, unknown_name
from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.base.keywords import DataKwargs, data_keywords
from demur.base.messages import warn
from demur.base.options import PRECISIONS
from demur.datasets.resolve import Data, DataOptions
from demur.features import runner
from demur.features.cache import caches_for
from demur.formats import model_file
from demur.images.decode import Preprocess
from demur.model.reference import sketch
from demur.model.rule import Judge
from demur.model.state import ModelState
from demur.runtime.exported import ExportedModel, is_exported
from demur.runtime.predictor import Decide, Predictor
from demur.runtime.verdicts import Verdicts
from demur.scores.registry import plain_needs


def _explaining_out_of_memory() -> AbstractContextManager[None]:
    return explaining_out_of_memory("Use --device cpu.", on_cpu="Free some memory.")


class Model(Predictor):
    """What `train`, `wrap`, `calibrate` and `load` return.

    Wherever a method takes `inputs`, these are paths, PIL images, arrays, tensors, encoded bytes
    or any DATA: one, or a list of them. Arrays are HW, HWC or CHW, or a batch of those.
    """

    def __init__(self, state: ModelState) -> None:
        self.state = state
        self.bf16 = False

    def __repr__(self) -> str:
        return (
            f"Model({len(self.classes)} classes, score={self.state.score!r}, "
            f"false_alarm={self.false_alarm:g})"
        )

    @property
    def classes(self) -> list[str]:
        return list(self.state.classes)

    @property
    def false_alarm(self) -> float:
        return self.state.false_alarm

    @property
    def threshold(self) -> float | dict[str, float]:
        """Scores above it are unknown. After per-class calibration, one for each class."""
        return self.state.threshold

    @property
    def preprocess(self) -> Preprocess:
        return self.state.preprocess

    @property
    def _gives(self) -> tuple[str, ...]:
        return self.state.gives

    @property
    def _batch_size(self) -> int:
        return runner.batch_size_for(self.state.networks, self.state.detector.needs)

    def to(self, device: str | torch.device, precision: str | None = None) -> "Model":
        """Move the model, and set its arithmetic.

        By default a frozen DINOv2 or SigLIP computes in 8 bits on a CPU where that is faster, and
        all else in float32. `precision` may be float32, int8, bf16, or auto, which adds bf16 to
        the default where the processor has it.
        """
        chosen, networks = choose_device(device), self.state.networks
        if precision not in (None, *PRECISIONS):
            raise unknown_name("precision", str(precision), PRECISIONS)
        nn.ModuleList([*networks, self.state.rule, self.state.heat or nn.Identity()]).to(chosen)
        for network in networks:
            network.set_precision(precision or "auto")
        in_eight_bits = any(network.runs_in_eight_bits for network in networks)
        if precision == "int8" and not in_eight_bits:
            warn("int8 needs a CPU and a transformer that was frozen in 8 bits; using float32.")
        self.bf16 = (
            precision in ("auto", "bf16") and not in_eight_bits and use_bf16(precision, chosen)
        )
        return self

    def embed(self, inputs: Data) -> np.ndarray:
        """The features of each whole image, (images, features), in the plain view. Those of
        several frozen backbones stand side by side."""
        networks = self.state.networks

        def features(pixels: np.ndarray) -> np.ndarray:
            with _explaining_out_of_memory():
                found = runner.run(
                    networks, torch.from_numpy(pixels), plain_needs(networks), self.bf16
                )
            return found.joined_features.cpu().numpy()

        return self._stacked(inputs, features)

    def judge(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Judge:
        """The model as one torch module: uint8 (N, height, width, 3) in, Verdicts out."""
        self._check_heat_maps(heat_maps)
        state = self.state
        rule = state.rule.at_rate(false_alarm, state.classes)
        caches = caches_for(state.networks, self.bf16) if cache else []
        return Judge(state.networks, rule, self.bf16, caches, state.heat if heat_maps else None)

    def _decider(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        return _on_arrays(self.judge(false_alarm, cache, heat_maps))

    def _explainer(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        judge, detector = self.judge(false_alarm, cache, heat_maps), self.state.detector
        plain = plain_needs(self.state.networks)

        def explain(pixels: np.ndarray) -> Verdicts[np.ndarray]:
            with torch.no_grad(), _explaining_out_of_memory():
                outputs = judge.outputs(torch.from_numpy(pixels), plain)
                features = sketch(detector.description(outputs.select(plain)))
                verdicts = judge.verdicts(outputs).numpy()
                return verdicts.changed(features=features, reason=detector.reasons(outputs))

        return explain

    def save(self, path: PathLike) -> None:
        """Write one self-contained file. An earlier file there stays whole until this one is.

        Unless the model was trained with `pictures`, the file shows no image and no path.
        """
        model_file.write(self.state, path)

    @sparing_the_host()
    def export(
        self,
        path: PathLike,
        check_on: Data = None,
        int8: bool = False,
        **options: Unpack[DataKwargs],
    ) -> dict[str, Any]:
        """Write one ONNX file, checked against PyTorch. Returns what the check found.

        `int8` quantises the backbone. That is checked on real images: those of `check_on`, or
        else the training data.
        """
        from demur.formats.onnx_export import export

        return export(self.state, path, check_on, int8, DataOptions(**data_keywords(options)))

    def info(self) -> dict[str, Any]:
        return self.state.info()

    @property
    def _most_false_alarms(self) -> float:
        return self.state.calibration.most_false_alarms(self.false_alarm)


def _on_arrays(judge: Judge) -> Decide:
    def decide(pixels: np.ndarray) -> Verdicts[np.ndarray]:
        with torch.no_grad(), _explaining_out_of_memory():
            return judge(torch.from_numpy(pixels)).numpy()

    return decide


@sparing_the_host()
def load(
    path: PathLike,
    network: nn.Module | None = None,
    device: str | torch.device = "auto",
    precision: str | None = None,
) -> Model:
    """As `demur.load`, for a model file alone."""
    if is_exported(path):
        raise DemurError(f"{path} is an export, which only predicts. Give the model file.")
    return Model(model_file.read(path, network)).to(device, precision)


def as_model(model: Model | ExportedModel | PathLike) -> Model:
    if isinstance(model, Model):
        return model
    return load(model.path if isinstance(model, ExportedModel) else model)
