"""Which part of a set a name stands for: `Training`, `seg_test`, `trainLabels`."""

import re
from typing import NamedTuple

PARTS = ("train", "val", "test")
_WORDS = {
    "train": ("train", "training", "trainval", "trn"),
    "val": ("val", "valid", "validation", "validate", "validating", "dev", "development"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "publictest", "privatetest"),
}
_IMAGES = "images?|imgs?|pictures?|pics?|photos?"
_FILLER = f"{_IMAGES}|(?:data)?sets?|data|files?|splits?|labels?|folder|of|v"
_PART = re.compile(
    "(?:{})(?:{})*".format(
        "|".join(f"(?P<{part}>{'|'.join(words)})" for part, words in _WORDS.items()), _FILLER
    )
)


class PartName(NamedTuple):
    part: str
    rest: tuple[str, ...]  # words that say something else, as in `bullet_train`
    is_plain: bool  # the word alone


def words_of(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def parse(name: str) -> PartName | None:
    parts, rest = set(), []
    for word in words_of(name):
        if found := _PART.fullmatch(word):
            parts.add(str(found.lastgroup))
        elif not re.fullmatch(_FILLER, word):
            rest.append(word)
    if len(parts) != 1:
        return None
    (part,) = parts
    return PartName(part, tuple(rest), name.casefold() in _WORDS[part])


def part_of(name: str) -> str | None:
    found = parse(name)
    return found.part if found else None


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images: `images_001`, `batch2`."""
    words = words_of(name)
    return bool(words) and (
        any(re.fullmatch(_IMAGES, word) for word in words)
        or all(re.fullmatch(f"{_FILLER}|part|batch|shard", word) for word in words)
    )


def grouped(names: list[str]) -> dict[str, list[str]]:
    """The names that are the parts of one set. A part has several only if they tie."""
    families: dict[tuple[str, ...], dict[str, list[str]]] = {}
    plain = set()
    for name in names:
        if found := parse(name):
            families.setdefault(found.rest, {}).setdefault(found.part, []).append(name)
            plain |= {name} if found.is_plain else set()
    # `seg_train` is a part beside `seg_test`; `bullet_train` beside `test_tube` is a class.
    likely = [rest for rest, parts in families.items() if not rest or len(parts) > 1]
    if not likely:
        return {}
    best = max(likely, key=lambda rest: ("train" in families[rest], len(families[rest]), not rest))
    return {
        part: [name for name in tied if name in plain] or tied
        for part, tied in families[best].items()
    }
