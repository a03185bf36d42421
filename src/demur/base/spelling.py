"""Messages name options as flags. For a Python caller, they are respelt here as arguments."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

# Arguments that are no options of `train`. A flag that Python lacks, such as --json, stays.
_SWITCHES = ("accept_accuracy", "per_class", "int8")
_ARGUMENTS = (
    *("check_on", "confidence", "config", "first_seed", "fit", "known", "limit", "most_classes"),
    *("output", "report", "scale", "seeds", "sort", "top", "unknown", "without"),
)
_VALUES = ("cpu", "cuda", "fast", "best", "frozen", "fine-tune", "scratch", "utf-8", "small", "all")
_LAYOUTS = ("table", "splits", "class-splits", "batches", "classes", "coco", "voc", "yolo")
_FLAG = re.compile(
    r"`[^`]*`"  # a whole command stays as it is
    r"|(?<![^\s(])--(?P<no>no-)?(?P<name>[a-z][a-z0-9-]*)(?![\w/=-]|\.\w)"
    r'(?P<gap> (?P<value>""|[\w-]+(?:[./]\w+)*))?'
)
_is_command = False  # not a ContextVar, since it holds for the server's threads too


@contextmanager
def speaking_of_flags() -> Iterator[None]:
    global _is_command
    before, _is_command = _is_command, True
    try:
        yield
    finally:
        _is_command = before


def for_the_caller(message: str) -> str:
    """`--no-turns` becomes `turns=False`, and `--recipe scratch` becomes `recipe="scratch"`."""
    return message if _is_command or "--" not in message else _FLAG.sub(_as_argument, message)


def _as_argument(flag: re.Match[str]) -> str:
    name, value, rest = (flag["name"] or "").replace("-", "_"), flag["value"], flag["gap"] or ""
    switches, arguments, values = _vocabulary()
    if name in switches:
        return f"{name}={not flag['no']}{rest}"
    if name not in arguments:
        return flag[0]
    if value and re.fullmatch(r'""|[A-Z]+|[\d.]+', value):
        return f"{name}={value}"
    # A column may have any name, which then ends its clause.
    is_column = name.endswith("_column") and flag.string[flag.end() :][:1] in ",.;)"
    if value and (is_column or value.partition("/")[0] in values or re.search(r"\d", value)):
        return f'{name}="{value}"'
    return f"{name}={rest}"


@functools.cache
def _vocabulary() -> tuple[set[str], set[str], set[str]]:
    from demur.base.options import TrainOptions, kind_of  # whose errors are spelt here

    options = fields(TrainOptions)
    return (
        {*_SWITCHES, *(option.name for option in options if kind_of(option) is bool)},
        {*_ARGUMENTS, *(option.name for option in options)},
        {*_VALUES, *_LAYOUTS, *(value for one in options for value in one.metadata["among"])},
    )
