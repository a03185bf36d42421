"""16-bit and floating-point pixels, brought to 8 bits on one scale."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.images import versions

Range = tuple[float, float]
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_INTEGER_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_FLOAT_WHITES = [1, 255]
_STRAY_IMAGES = 0.02  # the share of a set that may lie far from the rest
_HEADROOM = 0.125  # keeps what is clipped apart from the ordinary extremes
# Of the scale. New known images pass the training images' extremes too, but only by a little.
_MARGIN = 0.5
_MOST_FILLS = 8  # a set has few such values; the rest are faulty pixels, which pass anyway


class Spread(NamedTuple):
    """Where one deep image's values lie."""

    is_float: bool
    lowest: float
    low: float  # `low` and `high` leave out what may be strays
    high: float
    highest: float

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Spread":
        lowest, highest = extremes_of(pixels).tolist()
        # Fill values and saturation are an image's very extremes; a faulty pixel stands alone.
        inside = (pixels > lowest) & (pixels < highest)
        pairs = inside[:, 1:] & inside[:, :-1]
        low, high = lowest, highest
        if pairs.any():
            left, right = pixels[:, 1:], pixels[:, :-1]
            upper = np.maximum(left, right).min(where=pairs, initial=highest)
            lower = np.minimum(left, right).max(where=pairs, initial=lowest)
            low, high = sorted((upper.item(), lower.item()))
        return cls(pixels.dtype.kind == "f", lowest, low, high, highest)


@dataclass(frozen=True)
class Limits:
    """The values that may be clipped. Past them, a fire would look like the lamp in training."""

    low: float
    high: float
    fills: tuple[float, ...]  # beyond those, but in the training images: no data, or saturation

    @classmethod
    def of(cls, spreads: Sequence[Spread], scale: Range | None) -> "Limits | None":
        if scale is None:
            return None
        black, white = scale
        low = min(black, *(one.low for one in spreads)) - _MARGIN * (white - black)
        high = max(white, *(one.high for one in spreads)) + _MARGIN * (white - black)
        ends = (float(end) for one in spreads for end in (one.lowest, one.highest))
        fills = Counter(end for end in ends if not low <= end <= high).most_common(_MOST_FILLS)
        return cls(low, high, tuple(value for value, _ in fills))

    def check(self, pixels: np.ndarray, extremes: Sequence[float]) -> None:
        """As in `Spread`, a value counts only if its neighbour in the row is as far out."""
        sides = ((np.less, self.low), (np.greater, self.high))
        for extreme, (is_past, limit) in zip(extremes, sides, strict=True):
            if is_past(extreme, limit):
                far = is_past(pixels, np.float64(limit)) & ~np.isin(pixels, self.fills)
                if (far[:, 1:] & far[:, :-1]).any():
                    raise UnreadableImageError(
                        f"its values reach {extreme:g}, far outside the range of the training "
                        f"images; the model takes {self.low:g} to {self.high:g}"
                    )


@dataclass(frozen=True)
class Levels:
    """The values that become black and white, found once from the training images."""

    integer: Range | None = None
    floating: Range | None = None
    integer_limits: Limits | None = None  # without them, any value is clipped
    floating_limits: Limits | None = None

    @classmethod
    def of(cls, spreads: Sequence[Spread], version: int) -> "Levels":
        integers, floats = ([s for s in spreads if s.is_float == kind] for kind in (False, True))
        scale = _widest if version == versions.FIRST else _scale
        integer, floating = scale(integers, _INTEGER_WHITES), scale(floats, _FLOAT_WHITES)
        if version < versions.STRICT:
            return cls(integer, floating)
        return cls(integer, floating, Limits.of(integers, integer), Limits.of(floats, floating))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Levels":
        def read(value: Any) -> Any:
            if isinstance(value, Mapping):
                return Limits(value["low"], value["high"], tuple(value["fills"]))
            return value and tuple(value)

        return cls(**{name: read(value) for name, value in stored.items()})

    @property
    def own_range(self) -> Range | None:
        """The scale, if it follows the set's values and not a bit depth."""
        usual = [None, *((0, white) for white in _INTEGER_WHITES + _FLOAT_WHITES)]
        return next((span for span in (self.integer, self.floating) if span not in usual), None)

    def of_unit_floats(self, pixels: np.ndarray) -> np.ndarray:
        """For an array from 0 to 1. It has the training files' scale if they lay in that range."""
        if self.floating and self.floating[1] < 1:
            return self.to_uint8(pixels)
        return (pixels.astype(np.float32) * 255).round().astype(np.uint8)

    def to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        span = extremes_of(pixels).tolist()
        if limits := self.floating_limits if pixels.dtype.kind == "f" else self.integer_limits:
            limits.check(pixels, span)
        # A model that saw no such image has no scale for it, so the image's own values decide.
        if pixels.dtype.kind == "f":
            levels = self.floating or _enclosing(span, _FLOAT_WHITES)
        else:
            levels = self.integer or _enclosing(span, [255, 4095, 65535])
        assert levels is not None
        black, white = levels
        is_wide = pixels.dtype.itemsize > 4 or pixels.dtype == np.uint32
        with np.errstate(over="ignore"):  # a fill value may be the lowest float there is
            shifted = pixels.astype("f8" if is_wide else "f4") - black
            scaled = shifted * (255 / (white - black))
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


def _scale(spreads: list[Spread], usual_whites: list[int]) -> Range | None:
    """A usual range if the set fills half of it; else the set's own, without its strays."""
    if not spreads:
        return None
    strays = math.ceil(_STRAY_IMAGES * len(spreads)) if len(spreads) >= 5 else 0
    low = sorted(one.low for one in spreads)[strays]
    high = sorted(one.high for one in spreads)[-1 - strays]
    values = [value for one in spreads for value in (one.lowest, one.low, one.high, one.highest)]
    reach = high - low if high > low else math.inf
    near = [value for value in values if low - reach <= value <= high + reach]
    low, high = min(near), max(near)
    usual = _enclosing(near, usual_whites)
    assert usual is not None
    is_usual = usual != (low, high) or (low == 0 and high in usual_whites)
    if high == low or (is_usual and high - low >= (usual[1] - usual[0]) / 2):
        return usual
    room = _HEADROOM * (high - low)
    return float(low - room * (min(values) < low)), float(high + room * (max(values) > high))


def _widest(spreads: list[Spread], usual_whites: list[int]) -> Range | None:
    return _enclosing([end for one in spreads for end in (one.lowest, one.highest)], usual_whites)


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
