"""Users' text, on the way in and on the way out."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from demur.base.errors import DemurError

MAX_TEXT_BYTES = 2 * 1024**3
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class EncodingError(DemurError):
    """The bytes are not text in the encoding that was tried."""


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


def listing(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise DemurError(
            f"Unknown encoding '{encoding}'. Give a name such as utf-8, cp1251 or shift_jis."
        ) from None


def decode_text(
    raw: bytes, encoding: str | None, name: str, usual: str = "cp1252, cp1251 or cp932"
) -> str:
    """Unicode, or else `encoding`. No other is guessed: a few short labels fit many."""
    declared = json.detect_encoding(raw)  # "utf-8", unless the first bytes show another form
    tried = encoding if encoding and declared == "utf-8" else declared
    try:
        return raw.decode(tried)
    except UnicodeError as error:
        raise EncodingError(
            f"{name} is not {tried} text. Give its encoding with --encoding, such as {usual}."
        ) from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """With any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DemurError(f"{path} is larger than the limit of 2 GiB for a text file.")
        content = decode_text(path.read_bytes(), encoding, str(path))
    except OSError as error:
        raise DemurError(f"Cannot read {path}: {error.strerror}.") from error
    return re.sub("\r\n?", "\n", content).rstrip("\x1a")
