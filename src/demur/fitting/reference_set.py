"""Choosing what a model file keeps of known images."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from torch import Tensor

from demur.base.errors import UnreadableImageError
from demur.calibration.splits import spread_sample, units
from demur.datasets.store import DecodedImages
from demur.datasets.streaming import ahead, chunks
from demur.images import pictures
from demur.images.decode import Preprocess
from demur.model.reference import Examples, HeldOut, sketch
from demur.model.seen import short_keys
from demur.model.sources import place_of
from demur.runtime.verdicts import Verdicts

MOST_HELD_OUT, MOST_EXAMPLES = 1500, 1000
_PICTURE_SIDE = 128

Describe = Callable[[np.ndarray], Tensor]  # the features of these rows of the images


def held_out_of(
    images: DecodedImages, verdicts: Verdicts[np.ndarray], describe: Describe
) -> HeldOut:
    rows = spread_sample(verdicts.guess, MOST_HELD_OUT)
    scores, guesses = verdicts.score[rows], verdicts.guess[rows]
    return HeldOut(sketch(describe(rows)), scores, guesses, units(images)[rows].astype(np.int64))


def examples_of(images: DecodedImages, describe: Describe) -> Examples:
    rows = spread_sample(images.labels, MOST_EXAMPLES)
    return Examples(
        sketch(describe(rows)),
        images.labels[rows].astype(np.int64),
        short_keys(images.keys[rows]),
        [place_of(images.dataset, row) for row in rows],
    )


def pictures_of(images: DecodedImages, preprocess: Preprocess) -> list[bytes]:
    """Of the same images as `examples_of`."""

    def picture(row: int) -> bytes:
        try:
            return pictures.encoded(preprocess.upright(images.dataset.source(row), _PICTURE_SIDE))
        except UnreadableImageError:  # it has gone since it was decoded
            image = Image.fromarray(images.take(np.array([row]))[0])
            return pictures.encoded(preprocess.without_region.upright(image, _PICTURE_SIDE))

    rows = spread_sample(images.labels, MOST_EXAMPLES)
    made = ahead(lambda some: list(map(picture, some)), chunks(rows.tolist(), 32))
    return [one for some in made for one in some]
