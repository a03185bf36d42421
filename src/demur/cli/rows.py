"""Predictions as a table, CSV or JSONL, written as they come."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from demur.base.text import printable, spreadsheet_safe

if TYPE_CHECKING:
    from demur.runtime.verdicts import Prediction

Writer = Callable[["Prediction", bool], None]  # a row, and whether it is the first


def _table(classes: list[str], parts: list[str]) -> Writer:
    from demur.runtime.verdicts import full_path

    width = min(40, max(10, *(len(printable(name)) for name in classes)))

    def write(row: "Prediction", is_first: bool) -> None:
        if is_first:
            print(f"{'label':{width}}  {'best guess':{width}}  confidence  p-value  path")
        if row.error is not None:
            print(printable(f"{'(error)':{2 * width + 23}}  {full_path(row)}: {row.error}"))
            return
        label = printable(row.label or ("(unsure)" if row.unsure else "(unknown)"))
        guess = printable(row.best_guess or "")
        figures = f"{row.confidence:10.1%}  {row.p_value:7.4f}"
        place = full_path(row)
        if row.label_set:
            place += f"  [{', '.join(row.label_set)}]"
        if row.top:
            place += f"  ({', '.join(f'{name} {chance:.1%}' for name, chance in row.top.items())})"
        print(f"{label:{width}}  {guess:{width}}  {figures}  {printable(place)}")

    return write


def _csv(classes: list[str], parts: list[str]) -> Writer:
    writer = csv.writer(sys.stdout, lineterminator="\n")

    def cell(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, dict | list):
            return json.dumps(value)
        return spreadsheet_safe(value) if isinstance(value, str) else value

    def write(row: "Prediction", is_first: bool) -> None:
        values = row.as_dict()
        values |= {name: values.pop(name, None) for name in parts}
        if is_first:
            writer.writerow(values)
        writer.writerow(map(cell, values.values()))

    return write


def _jsonl(classes: list[str], parts: list[str]) -> Writer:
    return lambda row, is_first: print(json.dumps(row.as_dict()))


# Each takes the classes, and which of `frame` and `box` any of the rows will have.
WRITERS = {"table": _table, "csv": _csv, "jsonl": _jsonl}


def write_all(predictions: Iterable["Prediction"], write: Writer) -> int:
    """Returns how many inputs could not be read."""
    unreadable = 0
    try:
        for index, row in enumerate(predictions):
            write(row, index == 0)
            unreadable += row.error is not None
        sys.stdout.flush()
    except BrokenPipeError:  # a reader such as `head` has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return unreadable
