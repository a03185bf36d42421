"""16-bit and floating-point pixels, brought to 8 bits on one scale."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from demur.base.errors import UnreadableImageError

Range = tuple[float, float]
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@dataclass(frozen=True)
class Levels:
    """The values that become black and white, found once from the training images."""

    integer: Range | None = None
    floating: Range | None = None

    @classmethod
    def of(cls, extremes: Iterable[np.ndarray]) -> "Levels":
        """From each deep image's lowest and highest value, in that image's own type."""
        integers: list[float] = []
        floats: list[float] = []
        for pair in extremes:
            (floats if pair.dtype.kind == "f" else integers).extend(pair.tolist())
        return cls(
            _enclosing(integers, [2**bits - 1 for bits in (8, 10, 12, 14, 16)]),
            _enclosing(floats, [1, 255]),
        )

    def to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        span = extremes_of(pixels).tolist()
        # A model that saw no such image has no scale for it, so the image's own values decide.
        if pixels.dtype.kind == "f":
            levels = self.floating or _enclosing(span, [1, 255])
        else:
            levels = self.integer or _enclosing(span, [255, 4095, 65535])
        assert levels is not None
        black, white = levels
        scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
        return scaled.round().clip(0, 255).astype(np.uint8)


def extremes_of(pixels: np.ndarray) -> np.ndarray:
    pair = np.array([pixels.min(), pixels.max()])
    if not np.isfinite(pair).all():
        raise UnreadableImageError("it holds NaN or infinite pixels")
    return pair


def low_byte_mode(raw_mode: str) -> str | None:
    """Pillow keeps the high byte of 16-bit colour; the other byte order yields the low one."""
    if raw_mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") and raw_mode[-1] in _OTHER_BYTE_ORDER:
        return raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]
    return None


def _enclosing(values: list[float], usual_whites: list[int]) -> Range | None:
    if not values:
        return None
    low, high = min(values), max(values)
    for white in usual_whites:
        # Resampled float images overshoot their range a little.
        slack = 0.02 * white if isinstance(high, float) else 0
        if low >= -slack and high <= white + slack:
            return 0.0, float(white)
    return float(low), float(high if high > low else low + 1)
