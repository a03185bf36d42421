"""Whatever stands for one image before it is decoded."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from demur.images.boxes import Box, Size
from demur.images.frames import Clip, Frame
from demur.images.image_files import File

Whole = File | Image.Image | np.ndarray | Frame


class NamedBytes(bytes):
    """The content of a file, under the name that Pillow gives an opened one."""

    filename = ""

    @classmethod
    def of(cls, content: bytes, filename: str) -> "NamedBytes":
        named = cls(content)
        named.filename = filename
        return named


@dataclass(frozen=True, eq=False)
class Crop:
    """A box in a photo, as an image of its own."""

    photo: Whole
    box: Box
    photo_size: Size | None = None  # as the annotation states it


Source = Whole | Crop


class Part(NamedTuple):
    """Which of a file's images is meant."""

    frame: int | None = None
    box: Box | None = None

    def __str__(self) -> str:
        """To follow the file's path. It has the form of a URL's media fragment."""
        named = (("frame", self.frame), ("xywh", self.box))
        fragment = "&".join(f"{name}={value}" for name, value in named if value is not None)
        return fragment and f"#{fragment}"


def whole_of(source: Source) -> Whole:
    return source.photo if isinstance(source, Crop) else source


def part_of(source: Source) -> Part:
    whole = whole_of(source)
    frame = whole.number if isinstance(whole, Frame) else None
    return Part(frame, source.box if isinstance(source, Crop) else None)


def container_of(source: Source | Clip) -> File | Image.Image | np.ndarray:
    """The file, or the image in memory, that a source is all or part of."""
    whole = source if isinstance(source, Clip) else whole_of(source)
    whole = whole.clip if isinstance(whole, Frame) else whole
    return whole.file if isinstance(whole, Clip) else whole


def path_of(source: Source | Clip) -> Path | None:
    return found if isinstance(found := container_of(source), Path) else None
