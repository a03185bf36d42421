"""What the name of a folder, a file or a label says: a split, masks, or nothing of the class."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

_SPLIT_WORDS = {
    "train": ("train", "training", "trainval", "trn"),
    "val": ("val", "valid", "validation", "validate", "validating", "dev", "development"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "publictest", "privatetest"),
}
# Alone among other folders, these are more likely a vehicle or a verdict than a split.
EVERYDAY_WORDS = ("train", "training", "valid", "dev", "development")
_IMAGES = "images?|imgs?|pictures?|pics?|photos?"
_FILLER = f"{_IMAGES}|(?:data)?sets?|data|files?|splits?|labels?|folder|of|v"
_SPLIT = re.compile(
    "(?:{})(?:{})*".format(
        "|".join(f"(?P<{split}>{'|'.join(words)})" for split, words in _SPLIT_WORDS.items()),
        _FILLER,
    )
)
_IMAGE_FOLDER = re.compile(r"(jpe?g|png|rgb|left)?[ _-]?(images|imgs?)(8bit)?", re.IGNORECASE)
_MASK_WORDS = {"masks", "labels", "annotations", "segmentations", "gt", "groundtruth", "truth"}


class SplitWord(NamedTuple):
    split: str
    rest: tuple[str, ...]  # words that say something else, as in `bullet_train`
    is_plain: bool  # the word alone


def key_of(name: str) -> str:
    """The same for `File Name`, `file_name` and `fileName`."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def split_word(name: str) -> SplitWord | None:
    """The one split that a name such as `Training`, `seg_test` or `trainLabels` mentions."""
    splits, rest = set(), []
    for word in _words_of(name):
        if found := _SPLIT.fullmatch(word):
            splits.add(str(found.lastgroup))
        elif not re.fullmatch(_FILLER, word):
            rest.append(word)
    if len(splits) != 1:
        return None
    (split,) = splits
    return SplitWord(split, tuple(rest), name.casefold() in _SPLIT_WORDS[split])


def split_of(name: str) -> str | None:
    found = split_word(name)
    return found.split if found else None


def splits_among(names: Iterable[str]) -> dict[str, list[str]]:
    """The names that are the splits of one set. A split has several only if they tie."""
    families: dict[tuple[str, ...], dict[str, list[str]]] = {}
    plain = set()
    for name in names:
        if found := split_word(name):
            families.setdefault(found.rest, {}).setdefault(found.split, []).append(name)
            plain |= {name} if found.is_plain else set()
    # `seg_train` is a split beside `seg_test`; `bullet_train` beside `test_tube` is a class.
    likely = [rest for rest, splits in families.items() if not rest or len(splits) > 1]
    if not likely:
        return {}
    best = max(likely, key=lambda rest: ("train" in families[rest], len(families[rest]), not rest))
    return {
        split: [name for name in tied if name in plain] or tied
        for split, tied in families[best].items()
    }


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images: `images_001`, `batch2`."""
    words = _words_of(name)
    return bool(words) and (
        any(re.fullmatch(_IMAGES, word) for word in words)
        or all(re.fullmatch(f"{_FILLER}|part|batch|shard", word) for word in words)
    )


def holds_images(name: str) -> bool:
    """As YOLO, Pascal VOC and Cityscapes name it. `product photos` may be a class."""
    return bool(_IMAGE_FOLDER.fullmatch(name))


def holds_masks(name: str) -> bool:
    return not _MASK_WORDS.isdisjoint(_words_of(name))


def _words_of(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())
