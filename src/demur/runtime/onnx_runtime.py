"""The one place that imports ONNX Runtime."""

import importlib
from typing import Any

from demur.base import environment


def import_onnxruntime() -> Any:
    """With its telemetry off. The import reads the variable; the call is for a host program that
    has imported it already, and for Windows."""
    environment.set_default("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime
