"""An exported file, run by ONNX Runtime. Nothing here imports torch."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from demur.base.errors import DemurError, first_line
from demur.base.files import PathLike
from demur.base.messages import warn
from demur.base.options import check_rate
from demur.images.decode import Preprocess
from demur.runtime.cores import usable_cores
from demur.runtime.export_header import ExportHeader
from demur.runtime.onnx_runtime import import_onnxruntime
from demur.runtime.predictor import Decide, Predictor
from demur.runtime.verdicts import COLUMNS, Verdicts

# Optional inputs. The first is true unless it is given, and the second false.
HEAT_SWITCH, PREPARED_SWITCH = "wants_heat_map", "prepared"
_CUDA = "CUDAExecutionProvider"
_PIXELS_PER_CALL = 224 * 224  # on one core; more would only leave its cache
_PIXELS_AT_ONCE = 5_000_000  # in all calls; each takes up to 500 bytes
_ROUNDS = 4  # of calls in a batch
_ONLY_ERRORS = 3
_ANY_SIZE = ["height", "width", 3]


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
        self.path, self._device = path, device
        self._file: Path | bytes = Path(path).resolve()
        self._stamp = _stamp(self._file)
        self._start()
        if precision not in (None, "auto", own := self._header.precision):
            warn(f"{path} was exported in {own}, so --precision {precision} has no effect.")

    def _start(self) -> None:
        name = str(self.path)
        self._session = session = _open(self._file, self._device, name, threads=1)
        self._header = ExportHeader.read(session.get_modelmeta().custom_metadata_map, name)
        if session.get_inputs()[0].shape[1:] not in (_ANY_SIZE, list(self.preprocess.shape)):
            raise DemurError(f"{self.path} is damaged: its image size is not the graph's.")
        self._outputs = [output.name for output in session.get_outputs()]
        self._switches = [one.name for one in session.get_overridable_initializers()]
        on_cpu = _CUDA not in session.get_providers()
        cores, wider = (usable_cores(), 1) if on_cpu else (1, 16)
        pixels = self.preprocess.height * self.preprocess.width
        self._per_call = max(1, min(16 * wider, _PIXELS_PER_CALL * wider // pixels))
        self._calls = max(1, min(cores, _PIXELS_AT_ONCE // pixels))
        if (threads := cores // self._calls) > 1:
            self._session = _open(self._file, self._device, name, threads)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the whole file, so that it opens on another machine too."""
        content = self._file
        if isinstance(content, Path):
            if _stamp(content) != self._stamp:
                raise DemurError(f"{self.path} has changed or gone since it was loaded.")
            content = content.read_bytes()
        return {"path": self.path, "_device": self._device, "_file": content}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __repr__(self) -> str:
        return f"ExportedModel({len(self.classes)} classes, false_alarm={self.false_alarm:g})"

    @property
    def classes(self) -> list[str]:
        return list(self._header.classes)

    @property
    def false_alarm(self) -> float:
        return self._header.false_alarm

    @property
    def threshold(self) -> float | dict[str, float] | None:
        """As a Model's. A file of version 1 does not state it."""
        return self._header.threshold

    @property
    def preprocess(self) -> Preprocess:
        return self._header.preprocess

    @property
    def _batch_size(self) -> int:
        return self._per_call * self._calls * _ROUNDS

    @property
    def _gives(self) -> tuple[str, ...]:
        return tuple(name for name in self._outputs if name not in COLUMNS)

    def info(self) -> dict[str, Any]:
        return copy.deepcopy(self._header.info)

    @property
    def _most_false_alarms(self) -> float:
        return self._header.most_false_alarms

    def _decider(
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
            with ThreadPoolExecutor(self._calls) as pool:
                found = Verdicts.joined(list(pool.map(lambda one: self._run(one, names), pieces)))
            return _at_rate(found, self.false_alarm if false_alarm is None else false_alarm)

        return decide

    def _as_any_runtime(self, image: np.ndarray) -> Verdicts[np.ndarray]:
        """For one decoded image, which the graph cuts and resizes."""
        return self._run(image[None], list(COLUMNS), prepared=False)

    def _run(
        self, pixels: np.ndarray, names: list[str], prepared: bool = True
    ) -> Verdicts[np.ndarray]:
        switches = {HEAT_SWITCH: "heat_map" in names, PREPARED_SWITCH: prepared}
        inputs = {name: np.array(on) for name, on in switches.items() if name in self._switches}
        columns = self._session.run(names, {"images": np.ascontiguousarray(pixels), **inputs})
        return Verdicts(**dict(zip(names, columns, strict=True)))

    def _check_rate(self, false_alarm: float) -> None:
        check_rate("The false-alarm rate", false_alarm)
        if false_alarm < (least := self._header.least_false_alarm):
            raise DemurError(
                f"The export counts too few calibration images for a false-alarm rate of "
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


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _open(file: Path | bytes, device: str, name: str, threads: int) -> Any:
    onnxruntime = import_onnxruntime()
    providers: list[Any] = ["CPUExecutionProvider"]
    kind, _, index = device.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise DemurError(f"demur runs on cpu or cuda, not on '{device}'.")
    if kind != "cpu" and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": index or "0", "use_tf32": "0"}))
    elif kind == "cuda":
        raise DemurError(
            "An exported file needs onnxruntime-gpu to run on a GPU. It shares its files with "
            "onnxruntime, so run: pip uninstall onnxruntime onnxruntime-gpu, and then: pip "
            "install onnxruntime-gpu"
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_ERRORS
    options.enable_mem_pattern = False  # it takes more memory from the second call on
    try:
        session = onnxruntime.InferenceSession(os.fspath(file), options, providers=providers)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base
        raise DemurError(
            f"{name} is cut off, damaged or not an ONNX file ({first_line(error)})."
        ) from error
    if kind == "cuda":
        session.disable_fallback()
        if _CUDA not in session.get_providers():
            raise DemurError(
                f"ONNX Runtime cannot use {device}. Check the driver, and the versions of CUDA "
                "and cuDNN that onnxruntime-gpu asks for; or use --device cpu."
            )
    return session
