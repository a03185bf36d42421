"""Structural similarity (Wang et al. 2004), for PuzzleShuffle's SSIM labels."""

import torch
from torch import Tensor
from torch.nn import functional


def ssim(first: Tensor, second: Tensor, window: int = 11, sigma: float = 1.5) -> Tensor:
    """One value for each pair of images, with a Gaussian window."""
    if first.dtype == torch.uint8:
        first, second = first / 255, second / 255
    window = min(window, *first.shape[2:])
    offsets = torch.arange(window, device=first.device) - (window - 1) / 2
    kernel = (-(offsets**2) / (2 * sigma**2)).softmax(dim=0)
    planes = torch.cat([first, second, first * first, second * second, first * second], dim=1)
    count = planes.shape[1]
    for shape in ((window, 1), (1, window)):
        planes = functional.conv2d(planes, kernel.view(shape).repeat(count, 1, 1, 1), groups=count)
    a, b, aa, bb, ab = planes.chunk(5, dim=1)
    luminance = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    structure = (2 * (ab - a * b) + 0.03**2) / (aa - a * a + bb - b * b + 0.03**2)
    return (luminance * structure).mean(dim=(1, 2, 3))
