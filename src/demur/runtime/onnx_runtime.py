"""The one place that imports ONNX Runtime."""

import importlib
import os
from typing import Any


def import_onnxruntime() -> Any:
    """With its telemetry off. The import reads the variable; the call is for a host program that
    has imported it already, and for Windows."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime
