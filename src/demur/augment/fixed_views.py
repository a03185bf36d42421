"""Test-time views. They are fixed, so that one image always gets one answer."""

import random
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from demur.augment.crop_flip import crop_padding
from demur.augment.transforms import TRANSFORMS


@dataclass(frozen=True)
class View:
    """Shift, then mirror, then transform: a mirror after a turn would change the turn."""

    down: int = 0
    right: int = 0
    mirror: bool = False
    reflect: bool = True  # what a shift brings in: the image's reflection, or black
    transform: str = "identity"

    def __call__(self, images: Tensor) -> Tensor:
        if pad := max(abs(self.down), abs(self.right)):
            height, width = images.shape[2:]
            padded = functional.pad(images, (pad,) * 4, "reflect" if self.reflect else "constant")
            top, left = pad - self.down, pad - self.right
            images = padded[:, :, top : top + height, left : left + width]
        return TRANSFORMS[self.transform](images.flip(3) if self.mirror else images)


PLAIN = View()


def shifted_views(height: int, width: int, flips: bool) -> tuple[View, ...]:
    """The image and its mirror, each unshifted and at three shifts of a sixteenth of the side."""
    step = max(1, min(height, width) // 16)
    shifts = ((0, 0), (step, step), (step, -step), (-step, 0))
    mirrors = (False, True) if flips else (False,)
    return tuple(View(down, right, mirror) for down, right in shifts for mirror in mirrors)


def random_views(
    height: int, width: int, count: int, flips: bool, reflect: bool
) -> tuple[View, ...]:
    """Seeded draws of the training crop. Every second one is mirrored."""
    draw, pad = random.Random(0), crop_padding(height, width)
    return tuple(
        View(draw.randint(-pad, pad), draw.randint(-pad, pad), flips and index % 2 == 1, reflect)
        for index in range(count)
    )
