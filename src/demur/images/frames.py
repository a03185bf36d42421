"""Files of many frames: videos, animations and TIFF stacks."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from demur.base.errors import UnreadableImageError
from demur.images import image_files, video
from demur.images.image_files import File, Opened
from demur.images.video import Entry

Picture = Opened | np.ndarray
_ALWAYS_STILL = (".jpg", ".jpeg", ".bmp", ".pgm", ".ppm")  # spares opening each such file
_MOST_OPEN = 4  # readings in progress, over all files; each holds a decoder's frames
_lock = threading.RLock()
_owners: deque["weakref.ref[Clip]"] = deque()  # of each open reading, the oldest first


class _Reading:
    """A pass through a file, which stands at one frame."""

    def __init__(self, entries: Iterator[Entry]) -> None:
        self.entries: Iterator[Entry] | None = entries
        self.entry: Entry = (-1, "")

    def go_to(self, number: int) -> bool:
        """False if the file ends before it."""
        while self.entry[0] < number and self.entries is not None:
            try:
                self.entry = next(self.entries)
            except StopIteration:
                self.entry, self.entries = (sys.maxsize, ""), None
            except UnreadableImageError as error:
                self.entry, self.entries = (self.entry[0] + 1, str(error)), None
        return self.entry[0] == number


class Clip:
    """Frames are read in order at the cost of one pass, and in any order at some more."""

    def __init__(self, file: File, length: int | None = None) -> None:
        """A video has no `length` until it has been read."""
        self.file, self.is_video, self._length = file, length is None, length
        self._keyframes, self._readings = video.Keyframes(), list[_Reading]()

    def __reduce__(self) -> tuple[type, tuple[File, int | None]]:
        return Clip, (self.file, self._length)

    @property
    def stated_length(self) -> int:
        return self._length or video.stated_length(self.file)

    def frames(self, every: int = 1) -> Iterator["Frame"]:
        """Frames 0, `every`, and so on; and any that is lost, so that damage does not go unsaid."""
        number = 0
        while True:
            with _lock:
                reading = self._reading_for(number)
                if not reading.go_to(number):
                    return
                is_lost = isinstance(reading.entry[1], str)
            if is_lost or number % every == 0:
                yield Frame(self, number)
            number += 1

    def picture(self, number: int) -> Picture | str:
        """Or why there is none."""
        with _lock:
            reading = self._reading_for(number)
            found = reading.entry[1] if reading.go_to(number) else "the file ends before this frame"
            try:
                with image_files.naming_the_fault(self.file):
                    return found if isinstance(found, str) else found()
            except UnreadableImageError as error:
                return str(error)

    def _reading_for(self, number: int) -> _Reading:
        least = self._keyframes.before(number)[0] - 1
        if near := [one for one in self._readings if least <= one.entry[0] <= number]:
            return max(near, key=lambda one: one.entry[0])
        if self.is_video:
            reading = _Reading(video.entries(self.file, self._keyframes, number))
        else:
            reading = _Reading(_entries(self.file))
        self._readings.append(reading)
        _owners.append(weakref.ref(self))
        if len(_owners) > _MOST_OPEN and (owner := _owners.popleft()()):
            del owner._readings[0]
        return reading


@dataclass(frozen=True)
class Frame:
    """It holds no pixels, unless it was `loaded`."""

    clip: Clip
    number: int
    _picture: Picture | str | None = field(default=None, compare=False)

    def loaded(self) -> "Frame":
        return replace(self, _picture=self.clip.picture(self.number))

    def picture(self) -> Picture:
        found = self.clip.picture(self.number) if self._picture is None else self._picture
        if isinstance(found, str):
            raise UnreadableImageError(found)
        return found


def clip_of(file: File) -> Clip | None:
    """None for one image, and for a file that decoding will refuse with its reason."""
    if isinstance(file, Path) and file.suffix.lower() in _ALWAYS_STILL:
        return None
    if image_files.is_video(file):
        return Clip(file)
    try:
        with image_files.opened_for_frames(file) as frames:
            length = len(frames) if isinstance(frames, list) else getattr(frames, "n_frames", 1)
    except UnreadableImageError:
        return None
    return Clip(file, length) if length > 1 else None


def _entries(file: File) -> Iterator[Entry]:
    with image_files.opened_for_frames(file) as frames:
        if isinstance(frames, list):
            yield from enumerate(frames)
        elif frames is not None:
            for number in range(getattr(frames, "n_frames", 1)):
                yield number, partial(_frame_of, frames, number)


def _frame_of(animation: Image.Image, number: int) -> Image.Image:
    animation.seek(number)
    image_files.check_size(animation)
    return animation.copy()
