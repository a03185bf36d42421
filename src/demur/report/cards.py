"""Images as a page shows them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.images import pictures
from demur.images.decode import Preprocess, Source
from demur.runtime import heat

if TYPE_CHECKING:  # pages are made without torch too
    from demur.model.reference import Examples


@dataclass(frozen=True, eq=False)
class Picture:
    content: bytes | None  # None if the file has gone since it was judged
    caption: str
    path: str

    @classmethod
    def of(
        cls,
        source: Source,
        preprocess: Preprocess,
        caption: str,
        path: str,
        heat_map: np.ndarray | None = None,
    ) -> "Picture":
        try:
            image = preprocess.upright(source, pictures.PAGE_SIDE)
        except UnreadableImageError:
            return cls(None, caption, path)
        if heat_map is not None:
            image = heat.laid_over(image, heat_map, preprocess)
        return cls(pictures.encoded(image), caption, path)


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    cases: list[list[Picture]]
    total: int | None = None  # of which the cases are the first


def example_pictures(examples: "Examples", rows: np.ndarray, classes: list[str]) -> list[Picture]:
    return [
        Picture(examples.pictures[row], classes[examples.labels[row]], examples.paths[row])
        for row in rows
    ]
