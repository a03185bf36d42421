"""Rectangles in an upright image: a model's region, and a detector's boxes."""

from typing import NamedTuple

Size = tuple[int, int]  # width and height


class Box(NamedTuple):
    """In pixels, from the top left corner."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def edges(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, as Pillow takes them."""
        return self.x, self.y, self.x + self.width, self.y + self.height

    def lies_in(self, size: Size) -> bool:
        left, top, right, bottom = self.edges
        return 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]

    def scaled(self, old: Size, new: Size) -> "Box":
        """The same place in a resized image, where it keeps at least one pixel."""
        across, down = new[0] / old[0], new[1] / old[1]
        left, top, right, bottom = self.edges
        x, y = min(round(left * across), new[0] - 1), min(round(top * down), new[1] - 1)
        return Box(x, y, max(1, round(right * across) - x), max(1, round(bottom * down) - y))

    def within(self, size: Size) -> "Box":
        """The part that lies in an image, which may be empty."""
        left, top, right, bottom = self.edges
        x, y = max(left, 0), max(top, 0)
        return Box(x, y, max(0, min(right, size[0]) - x), max(0, min(bottom, size[1]) - y))
