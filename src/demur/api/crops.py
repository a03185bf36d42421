"""A detector's boxes as DATA."""

from typing import Any

from demur.base.errors import look_up
from demur.datasets.coordinates import FORMATS, crops_of, numbers_of
from demur.datasets.dataset import Dataset
from demur.datasets.readers.in_memory import snapshot, source_of


def crops(image: Any, boxes: Any, box_format: str) -> Dataset:
    """The boxes of one image, for `predict`, `stream` or `review` to answer one by one.

    Args:
        image: a path, a PIL image, an array or encoded bytes.
        boxes: N rows of four numbers, as a list, an array or a tensor. They are the upright
            image's pixels, or shares of its sides.
        box_format: `xyxy` for two corners, `xywh` for the top left corner and the size, or
            `cxcywh` for the centre and the size.
    """
    look_up("box format", box_format, FORMATS)
    photo: Any = snapshot(source_of(image, "The image"))
    rows = boxes.tolist() if hasattr(boxes, "tolist") else boxes
    numbers = [numbers_of(row, f"Box {index}") for index, row in enumerate(rows)]
    return Dataset.of("boxes", crops_of([photo] * len(numbers), numbers, box_format))
