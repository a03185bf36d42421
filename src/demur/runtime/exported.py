"""An exported file, run by ONNX Runtime. Nothing here imports torch."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from demur.base.errors import DemurError, first_line
from demur.base.files import PathLike
from demur.base.messages import warn
from demur.base.options import check_rate
from demur.images.decode import Preprocess
from demur.runtime.predictor import Decide, Predictor
from demur.runtime.verdicts import Verdicts

FORMAT_VERSION = 2  # a file that states none is of version 1
_PIXELS_PER_CALL = 224 * 224  # on one core; more would only leave its cache
_CALLS_PER_CORE = 4
_ONLY_ERRORS = 3


def is_exported(path: PathLike) -> bool:
    """By its first bytes: ONNX opens with its version, and a model file with a size and JSON."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(10)
    except OSError:
        return False
    is_named_so = Path(path).suffix.lower() == ".onnx"
    return start[8:] != b'{"' and (is_named_so or start.startswith(b"\x08"))


class ExportedModel(Predictor):
    """What `load` returns for an ONNX file that demur wrote. It predicts as a Model does."""

    def __init__(self, path: PathLike, device: str = "auto", precision: str | None = None) -> None:
        self.path = path
        self._session = _open(path, device)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._outputs = [output.name for output in self._session.get_outputs()]
        try:
            self._info = _described(metadata, path)
            self._preprocess = Preprocess.from_dict(self._info["preprocess"])
            if self._session.get_inputs()[0].shape[1:] != list(self._preprocess.shape):
                raise ValueError("the image size is not the graph's")
        except DemurError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise DemurError(f"{path} is damaged: its metadata is not valid ({error}).") from error
        if precision not in (None, "auto", own := self._info["export"]["precision"]):
            warn(f"{path} was exported in {own}, so --precision {precision} has no effect.")
        on_cpu = self._session.get_providers() == ["CPUExecutionProvider"]
        self._cores = _usable_cores() if on_cpu else 1
        pixels = self._preprocess.height * self._preprocess.width
        self._per_call = max(1, min(16, _PIXELS_PER_CALL // pixels)) * (1 if on_cpu else 16)

    def __repr__(self) -> str:
        return f"ExportedModel({len(self.classes)} classes, false_alarm={self.false_alarm:g})"

    @property
    def classes(self) -> list[str]:
        return list(self._info["classes"])

    @property
    def false_alarm(self) -> float:
        return self._info["false_alarm"]

    @property
    def threshold(self) -> float | dict[str, float] | None:
        """As a Model's. A file of version 1 does not state it."""
        return self._info.get("threshold")

    @property
    def preprocess(self) -> Preprocess:
        return self._preprocess

    @property
    def batch_size(self) -> int:
        return self._per_call * self._cores * _CALLS_PER_CORE

    @property
    def gives(self) -> tuple[str, ...]:
        return tuple(name for name in self._outputs if name not in Verdicts._fields)

    def info(self) -> dict[str, Any]:
        return json.loads(json.dumps(self._info))

    @property
    def most_false_alarms(self) -> float:
        # Version 1 does not say how many images set its threshold, so allow for the fewest.
        return self._info["export"].get("most_false_alarms", min(0.99, 5 * self.false_alarm))

    def decider(
        self, false_alarm: float | None = None, cache: bool = False, heat_maps: bool = False
    ) -> Decide:
        self._check_heat_maps(heat_maps)
        if false_alarm is not None:
            self._check_rate(false_alarm)
        if cache:
            warn("An exported file keeps no features, so --cache has no effect.")
        names = [name for name in self._outputs if heat_maps or name != "heat_map"]

        def decide(pixels: np.ndarray) -> Verdicts[np.ndarray]:
            # A call on each core is quicker than all the cores on each call.
            pieces = np.split(pixels, range(self._per_call, len(pixels), self._per_call))
            with ThreadPoolExecutor(self._cores) as pool:
                found = Verdicts.joined(list(pool.map(lambda one: self._run(one, names), pieces)))
            return _at_rate(found, self.false_alarm if false_alarm is None else false_alarm)

        return decide

    def _run(self, pixels: np.ndarray, names: list[str]) -> Verdicts[np.ndarray]:
        import onnxruntime

        options = onnxruntime.RunOptions()
        options.only_execute_path_to_fetches = True
        columns = self._session.run(names, {"images": np.ascontiguousarray(pixels)}, options)
        return Verdicts.of(dict(zip(names, columns, strict=True)))

    def _check_rate(self, false_alarm: float) -> None:
        check_rate("The false-alarm rate", false_alarm)
        least = self._info.get("least_false_alarm")
        if least is None and false_alarm < self.false_alarm:
            raise DemurError(
                f"{self.path} does not say how low a false-alarm rate its calibration allows. "
                "Export the model again."
            )
        if least is not None and false_alarm < least:
            raise DemurError(
                f"The model has too few calibration images for a false-alarm rate of "
                f"{false_alarm:g}; the least is {least:.3g}. Raise the rate, or run `demur "
                "calibrate` on more known images and export again."
            )


def _at_rate(found: Verdicts[np.ndarray], false_alarm: float) -> Verdicts[np.ndarray]:
    # The graph's p-values are float32. Through their shortest digits, 1/20 is 0.05 again.
    p_value = found.p_value.astype(str).astype(np.float64)
    unknown = found.p_value <= np.float32(false_alarm)
    p_value = np.where(unknown, p_value.clip(max=false_alarm), p_value)
    if found.unsure is not None:
        found = found.changed(unsure=(found.unsure | found.unknown) & ~unknown)
    return found.changed(p_value=p_value, unknown=unknown)


def _usable_cores() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _open(path: PathLike, device: str) -> Any:
    import onnxruntime

    providers: list[Any] = ["CPUExecutionProvider"]
    kind, _, index = device.partition(":")
    has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise DemurError(f"demur runs on cpu or cuda, not on '{device}'.")
    if kind == "cuda" and not has_gpu:
        raise DemurError("An exported file needs the package onnxruntime-gpu to run on a GPU.")
    if kind != "cpu" and has_gpu:
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index or "0", "use_tf32": "0"}))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _ONLY_ERRORS
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, providers=providers)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base
        raise DemurError(
            f"{path} is cut off, damaged or not an ONNX file ({first_line(error)})."
        ) from error


def _described(metadata: Mapping[str, str], path: PathLike) -> dict[str, Any]:
    if not {"classes", "preprocess", "false_alarm"} <= metadata.keys():
        raise DemurError(f"{path} is an ONNX file, but not one that `demur export` wrote.")
    version = int(metadata.get("format_version", 1))
    if version > FORMAT_VERSION:
        raise DemurError(
            f"{path} has format version {version}, newer than this demur reads "
            f"({FORMAT_VERSION}). Upgrade demur."
        )
    return {
        "export": {"precision": "float32"},
        "preprocess": json.loads(metadata["preprocess"]),
        **json.loads(metadata.get("info", "{}")),
        "format_version": version,
        "classes": [str(name) for name in json.loads(metadata["classes"])],
        "score": metadata["score"],
        "false_alarm": float(metadata["false_alarm"]),
    }
