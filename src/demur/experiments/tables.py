"""Running a table over seeds, and writing it beside the paper's."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np

from demur.base.text import printable
from demur.experiments.catalogue import Panel, Settings
from demur.experiments.measuring import Bench, selectors
from demur.experiments.roles import DOMAINS, Roles

_TITLES = {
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
        return roles.fill(entry["label"])
    if "unknown" in entry:
        return ", ".join(roles.name(selector) for selector in selectors(entry))
    if "known" in entry:
        return roles.name(entry["known"])
    return _TITLES.get(entry.get("metric", ""), str(entry.get("score", entry.get("recipe", ""))))


def with_own_domains(panel: Panel, roles: Roles) -> Panel:
    """A substitute for DomainNet gets a row for each half of each of its own domains."""
    if not (panel.rows_are_domains and roles.is_bound(DOMAINS)):
        return panel
    names = [path.name for path in roles.domains()]
    halves = list(itertools.product(names, "AB"))[1:]
    return replace(panel, rows=[{"unknown": f"{DOMAINS}/{name}:{half}"} for name, half in halves])


def run_tables(panels: list[Panel], bench: Bench, seeds: int) -> list[dict[str, Any]]:
    """One table for each measure of each panel."""
    tables, measured = [], []
    for panel in (with_own_domains(panel, bench.roles) for panel in panels):
        for m, measure in enumerate(panel.measures):
            rows = []
            for row in panel.rows:
                cells: list[dict[str, Any]] = []
                for c, column in enumerate(panel.columns):
                    settings = panel.cell(row, column, measure)
                    cells.append({"paper": panel.paper(row, c, m), "values": []})
                    measured.append((settings, cells[-1], cells[:-1]))
                rows.append({"label": label_of(row, bench.roles), "cells": cells})
            title = ", ".join(
                filter(None, [bench.roles.fill(panel.title), label_of(measure, bench.roles)])
            )
            columns = [label_of(column, bench.roles) for column in panel.columns]
            tables.append({"title": title, "columns": columns, "rows": rows})
    for seed in range(seeds):
        values = iter(bench.measure([one for one, _, _ in measured if not one.get("mean")], seed))
        for settings, cell, earlier in measured:
            cell["values"].append(_mean_of(earlier) if settings.get("mean") else next(values))
    for _, cell, _ in measured:
        found = cell["values"] = [value for value in cell["values"] if value is not None]
        cell["mean"] = float(np.mean(found)) if found else None
        cell["spread"] = float(np.std(found, ddof=1)) if len(found) > 1 else None
    return tables


def _mean_of(cells: list[dict[str, Any]]) -> float | None:
    """Of this seed's values in the row; a mean over fewer sets than the paper's would mislead."""
    values = [cell["values"][-1] for cell in cells]
    return None if None in values else float(np.mean(values))


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(text))


def to_markdown(table: dict[str, Any]) -> list[str]:
    lines = [f"## {escaped(table['title'])}", ""] if table["title"] else []
    header = ["", *map(escaped, table["columns"])]
    rows = [[escaped(row["label"]), *map(_cell_text, row["cells"])] for row in table["rows"]]
    return [
        *lines,
        *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)),
        "",
    ]


def _cell_text(cell: dict[str, Any]) -> str:
    ours = "" if cell["mean"] is None else f"{cell['mean']:.1f}"
    spread = "" if cell["spread"] is None else f" ± {cell['spread']:.1f}"
    paper = "" if cell["paper"] is None else f" ({cell['paper']:g})"
    return f"{ours}{spread}{paper}".strip()
