"""Running a table over seeds, and writing it beside the paper's."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from demur.base.text import printable
from demur.research.catalogue import Panel, Settings
from demur.research.claims import Measured, Reading, selectors
from demur.research.measuring import Bench
from demur.research.roles import DOMAINS, Roles

METRIC_TITLES = {
    "auroc": "AUROC",
    "aupr": "AUPR",
    "tnr_at_tpr95": "TNR@TPR95",
    "fpr_at_95": "FPR@95",
    "oscr": "OSCR",
    "accuracy": "Accuracy",
    "ece": "ECE",
    "cost": "Cost",
}


def label_of(entry: Settings, roles: Roles) -> str:
    if "label" in entry:
        return roles.fill(str(entry["label"]))
    if "unknown" in entry:
        return ", ".join(roles.name(selector) for selector in selectors(entry))
    if "known" in entry:
        return roles.name(entry["known"])
    return METRIC_TITLES.get(
        entry.get("metric", ""), str(entry.get("score", entry.get("recipe", "")))
    )


def with_own_domains(panel: Panel, roles: Roles) -> Panel:
    """A substitute for DomainNet gets a row for each half of each of its own domains."""
    if not (panel.rows_are_domains and roles.is_bound(DOMAINS)):
        return panel
    names = [path.name for path in roles.domains()]
    halves = list(itertools.product(names, "AB"))[1:]
    return replace(panel, rows=[{"unknown": f"{DOMAINS}/{name}:{half}"} for name, half in halves])


@dataclass
class _Cell:
    settings: Settings
    paper: float | None
    values: list[float | None] = field(default_factory=list)  # one for each seed
    readings: list[Reading | None] = field(default_factory=list)  # none in a column of means

    @property
    def is_mean(self) -> bool:
        return bool(self.settings.get("mean"))

    def as_dict(self) -> dict[str, Any]:
        found = [value for value in self.values if value is not None]
        return {
            "paper": self.paper,
            "values": found,
            "mean": float(np.mean(found)) if found else None,
            "spread": float(np.std(found, ddof=1)) if len(found) > 1 else None,
            "networks": [reading.training._asdict() for reading in self.readings if reading],
        }


class _Table:
    """One measure of one panel."""

    def __init__(self, panel: Panel, measure: int) -> None:
        self.panel, self.measure = panel, panel.measures[measure]
        self.rows = [
            [
                _Cell(panel.cell(row, column, self.measure), panel.paper(row, index, measure))
                for index, column in enumerate(panel.columns)
            ]
            for row in panel.rows
        ]

    def as_dict(self, roles: Roles) -> dict[str, Any]:
        titles = roles.fill(self.panel.title), label_of(self.measure, roles)
        return {
            "title": ", ".join(filter(None, titles)),
            "columns": [label_of(column, roles) for column in self.panel.columns],
            "rows": [
                {"label": label_of(row, roles), "cells": [cell.as_dict() for cell in cells]}
                for row, cells in zip(self.panel.rows, self.rows, strict=True)
            ],
        }


class Results(NamedTuple):
    tables: list[dict[str, Any]]
    cells: list[Measured]


def _tables_of(panels: list[Panel], roles: Roles) -> list[_Table]:
    panels = [with_own_domains(panel, roles) for panel in panels]
    return [_Table(panel, index) for panel in panels for index in range(len(panel.measures))]


def settings_of(panels: list[Panel], roles: Roles) -> list[Settings]:
    """Of every cell that is measured."""
    rows = [row for table in _tables_of(panels, roles) for row in table.rows]
    return [cell.settings for row in rows for cell in row if not cell.is_mean]


def run_tables(panels: list[Panel], bench: Bench, seeds: int) -> Results:
    tables = _tables_of(panels, bench.roles)
    rows = [row for table in tables for row in table.rows]
    measured = [cell for row in rows for cell in row if not cell.is_mean]
    for seed in range(seeds):
        readings = bench.measure([cell.settings for cell in measured], seed)
        for cell, reading in zip(measured, readings, strict=True):
            cell.readings.append(reading)
            cell.values.append(None if reading is None else reading.value)
        for row in rows:
            _add_means(row)
    cells = [Measured(cell.settings, cell.paper, cell.readings) for cell in measured]
    return Results([table.as_dict(bench.roles) for table in tables], cells)


def _add_means(row: list[_Cell]) -> None:
    """Of this seed's earlier cells; a mean over fewer sets than the paper's would mislead."""
    for index, cell in enumerate(row):
        if cell.is_mean:
            values: list[Any] = [one.values[-1] for one in row[:index] if not one.is_mean]
            cell.values.append(None if None in values else float(np.mean(values)))


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(text))


def to_markdown(table: dict[str, Any]) -> list[str]:
    lines = [f"## {escaped(table['title'])}", ""] if table["title"] else []
    header = ["", *map(escaped, table["columns"])]
    rows = [[escaped(row["label"]), *map(_cell_text, row["cells"])] for row in table["rows"]]
    lines += [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return [*lines, ""]


def claims_to_markdown(claims: list[dict[str, Any]]) -> list[str]:
    lines = ["| The paper's claim | Our lead (the paper's) | Verdict |", "| --- | --- | --- |"]
    for claim in claims:
        paper = claim["paper"] and round(claim["paper"], 1)
        lead = _cell_text({"mean": claim["gap"], "spread": claim["reach"], "paper": paper})
        lines.append(f"| {escaped(claim['text'])} | {lead} | {verdict_text(claim)} |")
    return [*lines, "", "A lead's ± is how far the seeds and the test images could move it.", ""]


def verdict_text(claim: dict[str, Any]) -> str:
    return escaped(": ".join(filter(None, (claim["verdict"], claim["reason"]))))


def _cell_text(cell: dict[str, Any]) -> str:
    ours = "" if cell["mean"] is None else f"{cell['mean']:.1f}"
    spread = "" if cell["spread"] is None else f" ± {cell['spread']:.1f}"
    paper = "" if cell["paper"] is None else f" ({cell['paper']:g})"
    return f"{ours}{spread}{paper}".strip()
