"""Arrays and tensors as images: the unambiguous layouts and ranges, and no others."""

from typing import Any

import numpy as np

from demur.base.errors import DemurError

_CHANNELS = (1, 3, 4)
_CHUNK = 1 << 24


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asanyarray(value)


def as_image(value: Any, name: str) -> np.ndarray:
    array = to_numpy(value)
    if array.ndim not in (2, 3):
        raise DemurError(f"{name} has shape {array.shape}; an image is HW, HWC or CHW.")
    return as_batch(array[None], name)[0]


def as_batch(value: Any, name: str) -> np.ndarray:
    """NHW or NHWC, as uint8, uint16, or floats from 0 to 1. One range holds for the whole batch."""
    array = to_numpy(value)
    if array.ndim not in (3, 4) or 0 in array.shape:
        raise DemurError(f"{name} has shape {array.shape}; images are NHWC, NCHW or NHW.")
    if array.ndim == 4:
        first, last = array.shape[1] in _CHANNELS, array.shape[3] in _CHANNELS
        if first == last:
            cause = "could have its channels first or last" if first else "has no channel axis"
            raise DemurError(
                f"{name}: an image of shape {array.shape[1:]} {cause}. Give height x width x "
                "channels with 1, 3 or 4 channels, or a PIL image."
            )
        array = array if last else array.transpose(0, 2, 3, 1)
        array = array[..., 0] if array.shape[3] == 1 else array
    return array if array.dtype in (np.uint8, np.uint16) else _in_one_range(array, name)


def _in_one_range(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise DemurError(f"{name} has type {array.dtype}; pixels must be numbers.")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise DemurError(f"{name} holds NaN or infinite values.")
    if array.dtype.kind == "b":
        return array * np.uint8(255)
    if array.dtype.kind == "f" and low >= -1e-3 and high <= 1 + 1e-3:
        return array  # a model may have a scale of its own for these
    result = np.empty(array.shape, np.uint8)
    step = max(1, _CHUNK // array[0].size)
    for start in range(0, len(array), step):
        chunk = array[start : start + step].astype(np.float32)
        if low < 0 or high > 255 or (chunk != chunk.round()).any():
            raise DemurError(
                f"{name} is {array.dtype} with values from {low:g} to {high:g}, a range that is "
                "ambiguous. Give floats from 0 to 1, whole numbers from 0 to 255, or uint16, "
                "without normalising them."
            )
        result[start : start + step] = chunk
    return result
