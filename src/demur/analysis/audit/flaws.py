"""The smallest flaw that a one-class model finds, by planting flaws in good images."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.base.messages import quiet
from demur.base.progress import progress
from demur.calibration.splits import spread_sample
from demur.datasets.dataset import Dataset
from demur.datasets.store import DecodedImages, decode_all
from demur.datasets.survey import survey
from demur.fitting.strategy import FitResult

FOUND_SHARE = 0.8
_IMAGES = 10
_SCRATCH_WIDTH = 1 / 8  # of its length


@dataclass(frozen=True)
class Flaw:
    contrast: float  # as a share of the range from black to white
    is_scratch: bool

    def planted(self, image: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """In the middle half of the image, where the part is likeliest to be. It is darker on a
        light place and lighter on a dark one."""
        centre = random.uniform(0.25, 0.75, 2) * image.shape[:2]
        start = (centre - size).clip(min=0).astype(int)
        window = tuple(slice(first, first + 2 * size + 1) for first in start)
        place, angle = image[window].astype(np.float32), random.uniform(0, np.pi)
        down, across = np.indices(place.shape[:2]) + (start - centre)[:, None, None]
        along = across * np.cos(angle) + down * np.sin(angle)
        aside = down * np.cos(angle) - across * np.sin(angle)
        width = max(1, size * _SCRATCH_WIDTH) if self.is_scratch else size
        distance = np.hypot((np.abs(along) - (size - width) / 2).clip(min=0), aside)
        covered = (width / 2 + 0.5 - distance).clip(0, 1)[..., None]
        change = math.copysign(255 * self.contrast, 127.5 - place.mean())
        flawed = image.copy()
        flawed[window] = (place + change * covered).round().clip(0, 255)
        return flawed


FLAWS = {
    "faint spot": Flaw(0.1, False),
    "faint scratch": Flaw(0.1, True),
    "clear spot": Flaw(0.3, False),
    "clear scratch": Flaw(0.3, True),
}


@dataclass(frozen=True, eq=False)
class Search:
    """Sizes are in the photos' own pixels."""

    caught: dict[int, float]  # the share at each size that was tried
    smallest: int | None
    example: DecodedImages  # with the smallest that was found, or else the largest

    def figures(self) -> dict[str, Any]:
        tried = [{"size": size, "caught": share} for size, share in sorted(self.caught.items())]
        return {"smallest": self.smallest, "tried": tried}


def smallest_found(result: FitResult) -> dict[str, Search]:
    """Only images that pass as they are get a flaw, or a false alarm would count as a find."""
    held, preprocess = result.split.calibrate, result.inputs.preprocess
    passing = np.flatnonzero(~result.held_out.unknown)
    rows = passing[spread_sample(held.labels[passing], _IMAGES, result.inputs.options.seed)]
    photos = survey(held.dataset.subset(rows), preprocess.version, preprocess.region)
    scale = math.sqrt(photos.height * photos.width / (preprocess.height * preprocess.width))
    sizes = [2**power for power in range(1, int(math.log2(min(preprocess.shape[:2]))))]

    def flawed(flaw: Flaw, size: int, rows: np.ndarray) -> DecodedImages:
        random = np.random.default_rng(result.inputs.options.seed)
        images = np.stack([flaw.planted(image, size, random) for image in held.take(rows)])
        return decode_all(Dataset.of("planted flaws", images), preprocess.without_region)

    def search(flaw: Flaw, advance: Callable[[int], None]) -> Search:
        caught: dict[int, float] = {}

        def is_found(size: int) -> bool:
            with quiet():
                verdicts = result.judge_like_held_out(flawed(flaw, size, rows), rows)
            caught[math.ceil(size * scale)] = float(verdicts.unknown.mean())
            advance(1)
            return bool(verdicts.unknown.mean() >= FOUND_SHARE)

        index = bisect.bisect_left(sizes, True, key=is_found)
        smallest = math.ceil(sizes[index] * scale) if index < len(sizes) else None
        return Search(caught, smallest, flawed(flaw, sizes[min(index, len(sizes) - 1)], rows[:1]))

    with progress("Planting flaws", len(FLAWS) * len(sizes).bit_length()) as advance:
        return {name: search(flaw, advance) for name, flaw in FLAWS.items()}


def verdict(searches: dict[str, Search], false_alarm: float) -> str:
    start = f"At {false_alarm * 100:g}% false alarms it finds"
    found = [f"a {name} of {one.smallest} pixels" for name, one in searches.items() if one.smallest]
    missed = [name for name, one in searches.items() if not one.smallest]
    if not found:
        return f"{start} none of the flaws that were planted."
    return f"{start} {', '.join(found)}{''.join(f', and no {name}' for name in missed)}."
