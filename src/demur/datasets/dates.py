"""The day on which each image was taken, where its group's name or its EXIF tells."""

import re
from datetime import date
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from demur.base.errors import UnreadableImageError
from demur.datasets.dataset import Dataset
from demur.images.frames import Frame
from demur.images.image_files import Opened, using
from demur.images.sources import Source, whole_of

# The year comes first. In 03/04/2024 the day and the month could be either.
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(?:([-_./:])(\d\d?)\2(\d\d?)(?!\d)|(\d\d)(\d\d)(?!\d))")
UNDATED = 0


def days_of(dataset: Dataset) -> np.ndarray:
    """Each image's day as an ordinal, or UNDATED. Groups that are all dates overrule EXIF."""
    if dataset.groups is not None:
        days = {group: day_in(str(group)) for group in set(dataset.groups) - {""}}
        if days and UNDATED not in days.values():
            return np.array([days.get(group, UNDATED) for group in dataset.groups])
    return np.array([_day_taken(dataset.source(row)) for row in range(len(dataset))])


def day_in(text: str) -> int:
    if (found := _DATE.search(text)) is None:
        return UNDATED
    try:
        return date(*map(int, filter(None, found.group(1, 3, 4, 5, 6)))).toordinal()
    except ValueError:
        return UNDATED


def _day_taken(part: Source) -> int:
    if isinstance(source := whole_of(part), Frame):
        return UNDATED
    if isinstance(source, Path | bytes):
        try:
            return using(source, _day_in_exif)
        except UnreadableImageError:
            return UNDATED
    return _day_in_exif(source)


def _day_in_exif(image: Opened | np.ndarray) -> int:
    """Not the plain DateTime tag, which an editor sets to the day of saving."""
    if not isinstance(image, Image.Image):
        return UNDATED
    if image.format == "PNG" and "exif" not in image.info:  # Pillow would decode it all to look
        return UNDATED
    try:
        tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
    except (SyntaxError, ValueError, TypeError, OSError):
        return UNDATED
    return day_in(str(tags.get(ExifTags.Base.DateTimeOriginal, "")))
