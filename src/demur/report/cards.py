"""Images as a page shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from demur.base.errors import UnreadableImageError
from demur.images import pictures
from demur.images.decode import Preprocess
from demur.images.sources import Source
from demur.runtime import heat

if TYPE_CHECKING:  # pages are made without torch too
    from demur.model.state import ModelState

_MOST_SOUGHT = 20  # nearest examples, of which some may have gone
_SIDE = 192  # of an example, which a page repeats many times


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
        side: int = pictures.PAGE_SIDE,
    ) -> "Picture":
        try:
            image = preprocess.upright(source, side)
        except UnreadableImageError:
            return cls(None, caption, path)
        if heat_map is not None:
            image = heat.laid_over(heat_map, preprocess.without_region.whole(image))
        return cls(pictures.encoded(image), caption, path)

    @classmethod
    def of_heat(
        cls, source: Source, preprocess: Preprocess, path: str, heat_map: np.ndarray
    ) -> "Picture":
        caption = "Where it is unusual" if heat_map.max() > 1 else "No one place stands out"
        return cls.of(source, preprocess, caption, path, heat_map)


@dataclass(frozen=True)
class Gallery:
    title: str
    explanation: str
    cases: list[list[Picture]]
    total: int | None = None  # of which the cases are the first
    paths: Sequence[str] = ()  # of them all, to copy


class NearestExamples:
    """Training images to show: from the model's own pictures, or else from their files."""

    def __init__(self, state: "ModelState") -> None:
        self.files, self.found = state.example_files(), dict[int, Picture | None]()

    def beside(self, features: np.ndarray, count: int, label: int | None = None) -> list[Picture]:
        """The nearest to one image's sketched features, in any class or in one."""
        if (examples := self.files.state.examples) is None:
            return []
        order = examples.nearest(features, _MOST_SOUGHT, label)
        return list(islice(filter(None, map(self._picture, order.tolist())), count))

    def _picture(self, row: int) -> Picture | None:
        state = self.files.state
        if row not in self.found and (examples := state.examples) is not None:
            caption = state.classes[examples.labels[row]]
            self.found[row] = None
            if examples.pictures:
                self.found[row] = Picture(examples.pictures[row], caption, examples.paths[row])
            elif (source := self.files.source(row)) is not None:
                path = examples.paths[row]
                self.found[row] = Picture.of(source, state.preprocess, caption, path, side=_SIDE)
        return self.found[row]
