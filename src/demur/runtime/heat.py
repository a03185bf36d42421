"""Heat maps as pictures. A colour stands for the same value on every image."""

import numpy as np
from PIL import Image

from demur.images.decode import Preprocess

# Clear while a place is as known images have them, yellow at 1, then red.
_LEVELS = (0.7, 1.0, 1.3, 1.8)
_COLOURS = ((255, 240, 80, 0), (255, 220, 0, 110), (255, 90, 0, 160), (220, 0, 30, 190))


def enlarged(patches: np.ndarray, size: tuple[int, int], preprocess: Preprocess) -> np.ndarray:
    """To an image's (width, height). What a centre crop cut off was not seen, and is 0."""
    width, height = seen = size
    if preprocess.resize == "crop":
        scale = min(width / preprocess.width, height / preprocess.height)
        seen = max(1, round(preprocess.width * scale)), max(1, round(preprocess.height * scale))
    whole = Image.new("F", size)
    inner = Image.fromarray(patches.astype(np.float32)).resize(seen, Image.Resampling.BILINEAR)
    whole.paste(inner, ((width - seen[0]) // 2, (height - seen[1]) // 2))
    return np.array(whole)


def laid_over(image: Image.Image, patches: np.ndarray, preprocess: Preprocess) -> Image.Image:
    values = np.nan_to_num(enlarged(patches, image.size, preprocess), nan=_LEVELS[-1])
    channels = [
        np.interp(values, _LEVELS, channel).astype(np.uint8)
        for channel in zip(*_COLOURS, strict=True)
    ]
    colour = Image.fromarray(np.stack(channels[:3], axis=2))
    return Image.composite(colour, image, Image.fromarray(channels[3]))
