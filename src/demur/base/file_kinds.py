"""Knowing demur's own files by their contents, those of earlier releases too."""

import json
import mmap
import os
import re
from enum import StrEnum
from pathlib import Path

from demur.base.errors import DemurError


class Kind(StrEnum):
    MODEL = "a demur model"
    CHECKPOINT = "a demur checkpoint"
    EXPORT = "a demur export"
    CHECKS = "the JSON file of a demur export"
    REPORT = "a demur report"
    FIGURES = "a JSON file of demur's figures"
    LOG = "a demur training log"
    LABELS = "a table of `demur label`"


_START_BYTES = 4096
_STARTS = {
    Kind.MODEL: rb'.{8}\{"__metadata__":\{"demur":"\{\\"kind\\": \\"model\\"',
    Kind.CHECKPOINT: rb'.{8}\{"__metadata__":\{"demur":"\{\\"kind\\": \\"checkpoint\\"',
    Kind.CHECKS: rb'\{\s*"kind": "demur export checks"',
    Kind.REPORT: rb"<!DOCTYPE html>.*<title>demur: ",
    Kind.LOG: rb'\{(?=[^\n]*"stage": \d)(?=[^\n]*"epoch": \d)',
    Kind.LABELS: rb'(\xef\xbb\xbf)?"?path"?[,;]"?label"?[,;]"?refuse"?[\r\n]',
}
_ONNX_START, _IN_EVERY_EXPORT = b"\x08", b"\x0a\x0bfalse_alarm\x12"  # a key of its metadata
# Of `evaluate`; of `audit`, `review` and `compare`; of `info`; of `reproduce`.
_KEYS_OF_FIGURES = (
    {"known_images", "false_alarm"},
    {"verdict", "skipped"},
    {"classes", "preprocess"},
    {"experiment", "markdown"},
)
_MOST_JSON_BYTES = 256 * 1024**2


def kind_of(path: Path) -> Kind | None:
    """None for any other file."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        for kind, pattern in _STARTS.items():
            if re.match(pattern, start, re.DOTALL):
                return kind
        if start.startswith(_ONNX_START):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
                return Kind.EXPORT if whole.rfind(_IN_EVERY_EXPORT) >= 0 else None
        if start.startswith(b"{"):
            try:
                keys = json.loads(start + file.read(_MOST_JSON_BYTES)).keys()
            except (ValueError, RecursionError):
                return None
            return Kind.FIGURES if any(own <= keys for own in _KEYS_OF_FIGURES) else None
    return None


def check_replaceable(path: Path, kind: Kind | None) -> None:
    """An empty file holds nothing to lose, and `mktemp` makes one."""
    try:
        if not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113 (never raises)
            return
        found = kind_of(path)
    except OSError as error:
        raise DemurError(f"Cannot write {path}: {error.strerror}.") from error
    if found != kind:
        what = f"is {found}" if found else f"is not {kind}"
        raise DemurError(
            f"Cannot write {path}: that would replace a file that {what}. Give another name, or "
            "delete the file first."
        )
