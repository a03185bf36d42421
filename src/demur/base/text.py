"""Users' text, on the way in and on the way out."""

import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from demur.base.errors import DemurError

MAX_TEXT_BYTES = 2 * 1024**3
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def canonical(name: str) -> str:
    """One spelling for a name that macOS stores decomposed and Windows composed."""
    return unicodedata.normalize("NFC", name)


def natural_key(name: str) -> list[str | int]:
    """Sorts `img2` before `img10`."""
    parts = re.split(r"([0-9]{1,18})", canonical(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spreadsheet_safe(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def listing(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def read_text(path: Path) -> str:
    """Read a text file in the encodings and line ends that editors and spreadsheets save."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DemurError(f"{path} is larger than the limit of 2 GiB for a text file.")
        raw = path.read_bytes()
    except OSError as error:
        raise DemurError(f"Cannot read {path}: {error.strerror}.") from error
    text = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise DemurError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", str(text)).rstrip("\x1a")
