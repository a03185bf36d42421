"""How each release prepares images. A stored model keeps the way that it was trained with."""

FIRST = 1  # a TIFF is its first page, with its values as stored
WHOLE_TIFFS = 2  # channel pages, bands and wide numbers are read as their tags say
STRICT = 3  # a file is refused rather than read in part: frames, a fourth band, far values
LATEST = STRICT
