"""What a worse camera, less well aimed, does to known images."""

import hashlib
import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

REVISION = 2  # raised whenever `corrupted` changes, so that cached features are computed again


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
    """One image moved, and then degraded. Its pixels seed the draws, so that its features can be
    cached."""
    seed = int(hashlib.sha256(pixels.tobytes()).hexdigest()[:15], 16)
    random = np.random.default_rng([0, seed])
    return degraded(_moved(pixels, random), random)


def _moved(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """By up to an eighth of each side, as a training crop is."""
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((height // 8,) * 2, (width // 8,) * 2, (0, 0)), mode="reflect")
    top, left = (random.integers(2 * (side // 8) + 1) for side in (height, width))
    return padded[top : top + height, left : left + width]


def degraded(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Blurred, dimmed, compressed or made noisy."""
    image, kind, strength = Image.fromarray(pixels), random.integers(4), random.random()
    if kind == 0:
        return np.asarray(_blur(image, (1 + 1.5 * strength) * min(image.size) / 224))
    if kind == 1:
        return np.asarray(_dim(image, 0.6 - 0.3 * strength))
    if kind == 2:
        return np.asarray(_jpeg(image, round(40 - 25 * strength)))
    noisy = pixels + random.normal(0, 5 + 10 * strength, pixels.shape)
    return noisy.round().clip(0, 255).astype(np.uint8)
