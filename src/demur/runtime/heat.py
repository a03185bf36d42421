"""Heat maps as pictures. A colour stands for the same value on every image."""

import numpy as np
from PIL import Image

from demur.images.decode import Shown

# Clear while a place is as known images have them, yellow at 1, then red.
_LEVELS = (0.7, 1.0, 1.3, 1.8)
_COLOURS = ((255, 240, 80, 0), (255, 220, 0, 110), (255, 90, 0, 160), (220, 0, 30, 190))


def enlarged(patches: np.ndarray, shown: Shown) -> np.ndarray:
    """To the image's size. What lies outside a region or a centre crop was not seen, and is 0."""
    whole, small = Image.new("F", shown.image.size), Image.fromarray(patches.astype(np.float32))
    whole.paste(small.resize(shown.seen.size, Image.Resampling.BILINEAR), shown.seen.edges)
    return np.array(whole)


def laid_over(patches: np.ndarray, shown: Shown) -> Image.Image:
    values = np.nan_to_num(enlarged(patches, shown), nan=_LEVELS[-1])
    channels = [
        np.interp(values, _LEVELS, channel).astype(np.uint8)
        for channel in zip(*_COLOURS, strict=True)
    ]
    colour = Image.fromarray(np.stack(channels[:3], axis=2))
    return Image.composite(colour, shown.image, Image.fromarray(channels[3]))
