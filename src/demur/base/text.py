"""Users' text, on the way in and on the way out."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from demur.base.errors import DemurError

MAX_TEXT_BYTES = 2 * 1024**3
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# With more candidates, a few labels among many ASCII paths are misread more often.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251", "cp932"]
_chosen_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)


class Text(NamedTuple):
    content: str
    doubt: str | None  # a warning for the user, if the encoding was a guess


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


@contextmanager
def reading_as(encoding: str | None) -> Iterator[None]:
    """Read text in this encoding instead of detecting one. None changes nothing."""
    check_encoding(encoding)
    token = _chosen_encoding.set(encoding or _chosen_encoding.get())
    try:
        yield
    finally:
        _chosen_encoding.reset(token)


def decode_text(raw: bytes, name: str) -> Text:
    if chosen := _chosen_encoding.get():
        try:
            return Text(raw.decode(chosen).removeprefix("\ufeff"), None)
        except UnicodeError as error:
            raise DemurError(f"{name} is not {chosen} text ({error}). Check --encoding.") from error
    matches = from_bytes(
        raw,
        cp_isolation=_ENCODINGS,
        threshold=1,
        language_threshold=0.5,
        preemptive_behaviour=False,
    )
    # A few words of UTF-8 can rank below a code page, but nothing else is valid UTF-8 by chance.
    utf8 = (one for one in matches if one.encoding == "utf_8" and "\0" not in str(one))
    found = next(utf8, matches.best())
    if found is None:
        raise DemurError(f"Cannot tell the encoding of {name}. Give --encoding, or use UTF-8.")
    content = str(found)
    if found.encoding.startswith("utf") or content.isascii():
        return Text(content, None)
    words = dict.fromkeys(word for word in re.split(r"[,;|/\t\r\n]", content) if not word.isascii())
    return Text(
        content,
        f"{name} is not Unicode. It was read in the encoding {found.encoding}, which gives "
        f"{listing([word[:40] for word in words], 4)}. If that is garbled, give --encoding.",
    )


def text_of(path: Path) -> Text:
    """Read a text file in the encodings and line ends that editors and spreadsheets save."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DemurError(f"{path} is larger than the limit of 2 GiB for a text file.")
        content, doubt = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise DemurError(f"Cannot read {path}: {error.strerror}.") from error
    return Text(re.sub("\r\n?", "\n", content).rstrip("\x1a"), doubt)


def read_text(path: Path, encoding: str | None = None) -> str:
    """`text_of`, with any doubt shown at once."""
    from demur.base.messages import warn  # messages imports this module

    with reading_as(encoding):
        content, doubt = text_of(path)
    if doubt:
        warn(doubt)
    return content
