"""What a worse camera does to known images."""

import hashlib
import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter


def _blur(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def _dim(image: Image.Image, light: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(light)


def _jpeg(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": lambda image: _blur(image, max(0.6, min(image.size) / 100)),
    "dim light": lambda image: _dim(image, 0.4),
    "JPEG compression": lambda image: _jpeg(image, 20),
}


def corrupt(pixels: np.ndarray, name: str) -> np.ndarray:
    return np.stack([np.asarray(CORRUPTIONS[name](Image.fromarray(image))) for image in pixels])


def corrupted(pixels: np.ndarray) -> np.ndarray:
    """One image blurred, dimmed, compressed or made noisy. Its pixels seed the draw, so that its
    features can be cached."""
    seed = int(hashlib.sha256(pixels.tobytes()).hexdigest()[:15], 16)
    random, image = np.random.default_rng([0, seed]), Image.fromarray(pixels)
    kind, strength = random.integers(4), random.random()
    if kind == 0:
        return np.asarray(_blur(image, (1 + 1.5 * strength) * min(image.size) / 224))
    if kind == 1:
        return np.asarray(_dim(image, 0.6 - 0.3 * strength))
    if kind == 2:
        return np.asarray(_jpeg(image, round(40 - 25 * strength)))
    noisy = pixels + random.normal(0, 5 + 10 * strength, pixels.shape)
    return noisy.round().clip(0, 255).astype(np.uint8)
