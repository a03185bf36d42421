"""What a worse camera does to known images."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(max(0.6, min(image.size) / 100)))


def _dim(image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(0.4)


def _jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=20)
    return Image.open(buffer)


CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": _blur,
    "dim light": _dim,
    "JPEG compression": _jpeg,
}


def corrupt(pixels: np.ndarray, name: str) -> np.ndarray:
    return np.stack([np.asarray(CORRUPTIONS[name](Image.fromarray(image))) for image in pixels])
