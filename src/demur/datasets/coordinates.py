"""Four numbers as a box: which columns hold them, and what they mean."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from demur.base.errors import DemurError, UnreadableImageError
from demur.base.text import listing
from demur.datasets.names import key_of
from demur.datasets.survey import upright_size
from demur.images.boxes import Box, Size
from demur.images.sources import Crop, Whole

Numbers = tuple[float, ...]
# Each gives the left, top, right and bottom edge. The names are torchvision's.
FORMATS: dict[str, Callable[..., Numbers]] = {
    "xyxy": lambda left, top, right, bottom: (left, top, right, bottom),
    "xywh": lambda x, y, width, height: (x, y, x + width, y + height),
    "cxcywh": lambda x, y, w, h: (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
}
_ABOUT_FORMATS = (
    "Give --box-format xyxy for two corners, xywh for the top left corner and the size, cxcywh "
    "for the centre and the size, or none to take whole images."
)
_SIZE = "w h", "width height"
_CORNER = "xmin ymin", "minx miny", "left top", "xtl ytl", "x0 y0", "x1 y1"
_OTHER_CORNER = "xmax ymax", "maxx maxy", "right bottom", "xbr ybr", "x1 y1", "x2 y2"
_CENTRE = "cx cy", "xc yc", "xcenter ycenter", "xcentre ycentre", "centerx centery"
# The columns' names, and the formats that they allow. The first that a table has is taken.
_NAMINGS = (
    *((f"{one} {other}", ("xyxy",)) for one, other in zip(_CORNER, _OTHER_CORNER, strict=True)),
    *((f"{centre} {size}", ("cxcywh",)) for centre in _CENTRE for size in _SIZE),
    *((f"{corner} {size}", ("xywh",)) for corner in _CORNER for size in _SIZE),
    *((f"x y {size}", ("xywh", "cxcywh")) for size in _SIZE),
)
_PREFIXES = "bbox", "box", "roi", "rect", ""
_ONE_COLUMN = re.compile("b?box(es)?|boundingbox(es)?")
_WITH_COMMA, _THOUSANDS = re.compile(r"-?\d+,\d+"), re.compile(r"-?[1-9]\d{0,2},\d{3}")
_MOST_CHECKED = 300  # boxes, whose photos are opened to see which format fits
_SLACK = 0.02  # of a side, by which a box may stick out


class BoxColumns(NamedTuple):
    indices: list[int]  # four, or one that holds all four numbers
    formats: tuple[str, ...]  # that their names allow


def box_columns(header: Sequence[str], table: str) -> BoxColumns | None:
    keys, found = list(map(key_of, header)), []
    for prefix in _PREFIXES:
        for naming, formats in _NAMINGS:
            if set(wanted := [prefix + name for name in naming.split()]) <= set(keys):
                found.append(BoxColumns(list(map(keys.index, wanted)), formats))
                break
    if found and any({f"{prefix}x3", f"{prefix}y3"} <= set(keys) for prefix in _PREFIXES):
        raise DemurError(
            f"{table} has outlines of more than two corners. Give their boxes as xmin, ymin, xmax "
            "and ymax instead, or give --box-format none to take whole images."
        )
    found = found or [
        BoxColumns([index], tuple(FORMATS))
        for index, key in enumerate(keys)
        if _ONE_COLUMN.fullmatch(key)
    ]
    if len(found) > 1:
        raise DemurError(
            f"{table} has several kinds of boxes, in "
            f"{listing([header[one.indices[0]] for one in found])}. Keep one kind, or give "
            "--box-format none to take whole images."
        )
    return found[0] if found else None


def numbers_of(values: Any, place: str) -> Numbers:
    with suppress(TypeError, ValueError, OverflowError):
        numbers = tuple(map(float, values))
        if len(numbers) == 4 and all(abs(number) < 2**31 for number in numbers):
            return numbers
    raise DemurError(f"{place}: a box is four numbers, not {str(values)[:80]}.")


def with_decimal_points(by_column: Sequence[Iterable[Any]], table: str) -> Sequence[Iterable[Any]]:
    """For cells that a spreadsheet wrote with decimal commas."""
    texts = (cell.strip() for cells in by_column for cell in cells if isinstance(cell, str))
    if not (with_comma := list(filter(_WITH_COMMA.fullmatch, texts))):
        return by_column
    if all(map(_THOUSANDS.fullmatch, with_comma)):
        raise DemurError(
            f"{table}: the comma in {with_comma[0]} may mark decimals or thousands. Save the boxes "
            "with decimal points, and without separators of thousands."
        )
    # Swapped, so that a point among them is refused rather than misread.
    swap = str.maketrans(",.", ".,")
    return [[c.translate(swap) if isinstance(c, str) else c for c in cells] for cells in by_column]


def are_shares(boxes: Sequence[Numbers]) -> bool:
    """Of the image's sides, rather than pixels: no set's boxes all lie in its first two pixels."""
    return max(map(max, boxes), default=math.inf) < 2


class Sizes:
    """Opens each photo's header once. None for one that cannot be read, which decoding names."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Whole, Size | None]] = {}

    def __call__(self, photo: Whole) -> Size | None:
        if id(photo) not in self.known:
            self.known[id(photo)] = photo, None
            with suppress(UnreadableImageError):
                self.known[id(photo)] = photo, upright_size(photo)
        return self.known[id(photo)][1]


def box_of(edges: Numbers, scale: Size = (1, 1)) -> Box:
    left, top, right, bottom = (round(e * side) for e, side in zip(edges, scale * 2, strict=True))
    return Box(left, top, right - left, bottom - top)


def box_around(xs: Sequence[float], ys: Sequence[float], place: str) -> Numbers:
    return numbers_of((min(xs), min(ys), max(xs), max(ys)), place)


def crops_of(
    photos: Sequence[Whole], boxes: Sequence[Numbers], form: str, stated: Sequence[Size | None] = ()
) -> list[Crop]:
    size_of, is_relative = Sizes(), are_shares(boxes)
    scales = [(size_of(photo) or (0, 0)) if is_relative else (1, 1) for photo in photos]
    cut = [box_of(FORMATS[form](*box), scale) for box, scale in zip(boxes, scales, strict=True)]
    if is_relative or sum(map(_may_be_its_photos, stated, cut)) <= len(cut) / 2:
        stated = [None] * len(cut)
    return list(map(Crop, photos, cut, stated))


def _may_be_its_photos(size: Size | None, box: Box) -> bool:
    """A table's width and height may also be the box's own, or in other units."""
    if size is None or 0 in size or not _fits(box.edges, size):
        return False
    return max(abs(one - other) for one, other in zip(size, box.size, strict=True)) > 1


def format_of(
    photos: Sequence[Whole], boxes: Sequence[Numbers], formats: Sequence[str], columns: str
) -> str:
    """The one among `formats` by which the boxes lie in their photos."""
    if len(formats) == 1 and formats[0] == "xyxy":
        return formats[0]
    size_of, is_relative, step = Sizes(), are_shares(boxes), -(-len(boxes) // _MOST_CHECKED)
    sizes = [(1, 1) if is_relative else size_of(photo) for photo in photos[::step]]
    checked = [(box, size) for box, size in zip(boxes[::step], sizes, strict=True) if size]
    misfits = {
        form: sum(not _fits(FORMATS[form](*box), size) for box, size in checked) for form in formats
    }
    best = [form for form in formats if misfits[form] == min(misfits.values())]
    # In pixels, x, y, width and height are what they are everywhere in demur, unless the photos
    # speak against it. Detectors that give the centre give shares, or name it.
    is_usual = formats[0] == "xywh" and (len(formats) == 1 or not is_relative)
    if is_usual and best[0] == "xywh" and misfits["xywh"] <= len(checked) / 2:
        return "xywh"
    most = len(checked) / 2 if len(formats) == 1 else 0
    if not is_usual and len(best) == 1 and misfits[best[0]] <= most:
        return best[0]
    fault = "can be read in more than one way" if len(formats) > 1 else "do not fit the images"
    raise DemurError(f"{columns} {fault}. {_ABOUT_FORMATS}")


def _fits(edges: Numbers, size: Size) -> bool:
    left, top, right, bottom = (edge / side for edge, side in zip(edges, size * 2, strict=True))
    return -_SLACK <= left < right <= 1 + _SLACK and -_SLACK <= top < bottom <= 1 + _SLACK
