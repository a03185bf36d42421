"""Experiments as data. docs/extending.md describes the file format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from demur.base.errors import DemurError, look_up
from demur.base.options import read_config
from demur.base.text import natural_key
from demur.datasets.options import DataOptions
from demur.research.claims import Claim, Settings

_DECLARED = Path(__file__).parent / "declared"
_PANEL_KEYS = ("title", "base", "rows", "columns", "measures")
_KEYS = (
    *_PANEL_KEYS,
    "panel",
    "figure",
    "notes",
    "claims",
    "rows_are_domains",
    "keeps",
    "small",
    "small_known",
)
# The command sets these for all cells at once.
_OF_NO_CELL = ("seed", *(one.name for one in fields(DataOptions)))


@dataclass(frozen=True)
class Panel:
    """A cell's settings are the experiment's, the panel's, its row's, its column's and its
    measure's, the later overriding the earlier."""

    title: str
    base: Settings
    rows: list[Settings]
    columns: list[Settings]
    measures: list[Settings]
    rows_are_domains: bool = False

    def cell(self, row: Settings, column: Settings, measure: Settings) -> Settings:
        merged = {**self.base, **row, **column, **measure, "schedule": self.base.get("epochs")}
        if merged.get("metric") == "cost":
            usual = {**self.base, "known": merged.get("known"), "recipe": "plain"}
            merged["relative_to"] = usual | merged.get("relative_to", {})
        return {key: value for key, value in merged.items() if key not in ("label", "paper")}

    def paper(self, row: Settings, column: int, measure: int) -> float | None:
        """A row's `paper` lists the printed figures column by column, each with its measures."""
        printed = re.findall(r"\d+(?:\.\d+)?|-", str(row.get("paper", "")))
        if not printed:
            return None
        if len(printed) != len(self.columns) * len(self.measures):
            raise DemurError(f"The row '{row['paper']}' does not have one figure for each cell.")
        figure = printed[column * len(self.measures) + measure]
        return None if figure == "-" else float(figure)


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    panels: list[Panel]
    figure: str | None = None
    notes: list[str] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    keeps: list[str] = field(default_factory=list)  # settings that are its subject, at any scale
    small: Settings = field(default_factory=dict)  # what else it needs to fit a laptop
    small_known: list[str] = field(default_factory=list)  # if any, the only sets it trains on there


def shipped() -> list[Experiment]:
    return [
        read(path) for path in sorted(_DECLARED.glob("*.toml"), key=lambda p: natural_key(p.stem))
    ]


def find(name: str) -> Experiment:
    if name.endswith(".toml"):
        return read(Path(name))
    return read(look_up("experiment", name, {path.stem: path for path in _DECLARED.glob("*.toml")}))


def read(path: Path) -> Experiment:
    declared = read_config(path)
    _check_keys(declared, _KEYS)
    try:
        panels = [_panel(declared, panel) for panel in declared.get("panel", [{}])]
    except (TypeError, AttributeError) as error:
        raise DemurError(f"{path}: rows, columns and measures must be lists of tables.") from error
    try:
        claims = [Claim(**claim) for claim in declared.get("claims", [])]
    except TypeError as error:
        raise DemurError(
            f"{path}: a claim takes text, and tables of settings in ahead and behind; and perhaps "
            "among, unless, margin, or baseline with factor."
        ) from error
    if not isinstance(small := declared.get("small", {}), dict):
        raise DemurError(f"{path}: small must be a table of options, such as {{ epochs = 2 }}.")
    small_known = declared.get("small_known", [])
    trained_on = [
        panel.cell(row, column, {}).get("known")
        for panel in panels
        for row in panel.rows
        for column in panel.columns
    ]
    if not isinstance(small_known, list) or any(one not in trained_on for one in small_known):
        raise DemurError(f"{path}: small_known must list sets that its cells name as known.")
    return Experiment(
        name=path.stem,
        title=str(declared.get("title", path.stem)),
        panels=panels,
        figure=declared.get("figure"),
        notes=declared.get("notes", []),
        claims=claims,
        keeps=declared.get("keeps", []),
        small=small,
        small_known=small_known,
    )


def _check_keys(table: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in table:
        look_up("key", key, dict.fromkeys(known))


def _panel(experiment: Mapping[str, Any], panel: Mapping[str, Any]) -> Panel:
    def axis(name: str, default: Settings) -> list[Settings]:
        return [{**entry} for entry in panel.get(name, experiment.get(name, [default]))]

    _check_keys(panel, _PANEL_KEYS)
    made = Panel(
        str(panel.get("title", "")),
        {**experiment.get("base", {}), **panel.get("base", {})},
        axis("rows", {}),
        axis("columns", {}),
        axis("measures", {}),
        experiment.get("rows_are_domains", False),
    )
    for settings in (made.base, *made.rows, *made.columns, *made.measures):
        if key := next((key for key in settings if key in _OF_NO_CELL), None):
            raise DemurError(
                f"A table cannot set {key}. Give --seeds, --first-seed or --set to the command."
            )
    return made
