"""Labels in any shape or spelling, as positions in a list of classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from demur.base.errors import DemurError
from demur.base.messages import warn
from demur.base.text import canonical, listing, natural_key
from demur.datasets.names import key_of
from demur.datasets.options import DataOptions
from demur.images.arrays import is_array, to_numpy

_WHOLE_NUMBER = re.compile(r"\+?(-?)0*([0-9]+)(?:[.,]0{1,2}|\.0{4,})?")
_INVISIBLE = re.compile("[\0\ufeff\u200b]")
# Case is the meaning of a letter, an element or a genotype.
_LONGEST_SYMBOL, _SHORT_WORDS = 2, ("ok", "ng", "no")
LONE, UNSURE = "lone-strangers", "unsure"  # folders of `review --sort` that are no classes
# What R, pandas, SQL and spreadsheets write for a missing value.
MISSING = frozenset(
    "NA N/A n/a #N/A <NA> NaN nan NAN null Null NULL \\N #REF! #VALUE! #NAME? #DIV/0!".split()  # noqa: SIM905
)
# Where people and labelling tools put what has no class yet.
_NO_LABEL = re.compile(
    "(no|without|missing|to)labels?|(un|not|tobe)(label+ed|sorted|annotated|categori[sz]ed)"
    f"(images|photos|data)?|topredict|inference|{key_of(LONE)}|{key_of(UNSURE)}"
)


def is_unlabelled(name: str, options: DataOptions) -> bool:
    """Whether a label or a folder's name says that its images have no class."""
    if options.unlabelled is not None:
        return not name or meaning(name) in map(meaning, options.unlabelled.split(","))
    if meaning(name) in options.is_class:
        return not options.is_class[meaning(name)]
    return not name or name in MISSING or bool(_NO_LABEL.fullmatch(key_of(name)))


def tidy(text: str) -> str:
    """With single, ordinary spaces."""
    return canonical(" ".join(_INVISIBLE.sub("", text).split()))


def meaning(label: str) -> str:
    """The same for all spellings of one class: `1`, `01` and `1.0`, or `Cat` and `cat `."""
    text = tidy(label)
    if number := _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", text)):
        return number[1] + number[2]
    is_symbol = len(text) <= _LONGEST_SYMBOL and text.casefold() not in _SHORT_WORDS
    return text if is_symbol else text.casefold()


def positions_among(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each name's place in `classes`, under another spelling if need be; -1 if absent."""
    exact, taken = {name: index for index, name in enumerate(classes)}, set(names)
    counts = Counter(map(meaning, classes))
    loose = {
        meaning(name): index
        for name, index in exact.items()
        if name not in taken and counts[meaning(name)] == 1
    }
    return np.array([exact.get(name, loose.get(meaning(name), -1)) for name in names], np.int64)


def encode(
    name: str, labels: Any, classes: Sequence[str] | None, count: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """`count` is the number of images, which tells batches of labels from one-hot rows."""
    if hasattr(labels, "columns"):
        if classes is None and len(labels.columns) > 1:
            classes = list(labels.columns)
        labels = labels.to_numpy()
    values = _one_for_each(name, labels, count)
    names = None if classes is None else [_class_name(value) for value in _plain(classes)]
    if names is not None and len(set(names)) < len(names):
        raise DemurError(f"{name} lists a class twice in `classes`.")
    if names is not None and all(isinstance(value, int) for value in values):
        if outside := [value for value in values if not 0 <= value < len(names)]:
            raise DemurError(f"{name} has the label {outside[0]} but only {len(names)} classes.")
        return np.array(values, dtype=np.int64), tuple(names)
    texts = [_class_name(value) for value in values]
    if names is None:
        spelling = _one_spelling_each(name, texts)
        texts = [spelling[text] for text in texts]
        names = sorted(set(texts), key=lambda text: (natural_key(text), text))
    distinct = list(dict.fromkeys(texts))
    position = dict(zip(distinct, positions_among(distinct, names), strict=True))
    if missing := [text for text in distinct if position[text] < 0]:
        raise DemurError(f"{name} has the label '{missing[0]}', which is not in `classes`.")
    return np.array([position[text] for text in texts], dtype=np.int64), tuple(names)


def _plain(value: Any) -> Any:
    """Python's own lists and numbers in place of arrays, tensors and columns."""
    if isinstance(value, str | int):
        return value
    value = value.toarray() if hasattr(value, "toarray") else value
    value = to_numpy(value) if is_array(value) else value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _one_for_each(name: str, labels: Any, count: int) -> list[Any]:
    values = _plain(labels)
    if not isinstance(values, list):
        raise DemurError(f"{name}: give a label for each image, not a {type(labels).__name__}.")
    if values and all(isinstance(value, list) for value in values):
        widths = set(map(len, values))
        if widths == {1} or (len(values) != count and sum(map(len, values)) == count):
            return _one_for_each(name, [item for row in values for item in row], count)
        if len(widths) == 1 and all(row.count(1) == 1 == len(row) - row.count(0) for row in values):
            return [row.index(1) for row in values]
    for position, value in enumerate(values):
        is_missing = value is None or type(value).__name__ in ("NAType", "NaTType")
        if is_missing or isinstance(value, float | list | Mapping):
            raise DemurError(
                f"{name}: each label must be one whole number, one class name or a one-hot row, "
                f"but label {position} is {str(value)[:60]}."
            )
    return values


def _class_name(value: Any) -> str:
    return canonical(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def _one_spelling_each(name: str, texts: list[str]) -> dict[str, str]:
    counts, families = Counter(texts), dict[str, list[str]]()
    for text in sorted(counts, key=lambda t: (t != tidy(t), -counts[t], len(t), t)):
        families.setdefault(meaning(text), []).append(text)
    if merged := [family for family in families.values() if len(family) > 1]:
        shown = "; ".join(f"{listing(family)} as '{family[0]}'" for family in merged[:8])
        warn(f"{name}: took spellings of one label as one class: {shown}.")
    cases = Counter(key.casefold() for key in families)
    if twins := sorted(key for key in families if cases[key.casefold()] > 1):
        warn(f"{name}: {listing(twins)} differ only in case but count as separate classes.")
    return {text: family[0] for family in families.values() for text in family}
