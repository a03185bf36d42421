"""What a paper concludes from a table, checked against our cells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Settings = dict[str, Any]
HELD, NOT_HELD, WITHIN_SPREAD, NOT_RUN = "held", "not held", "within the spread", "not run"
_UNSET = {"metric": "auroc", "recipe": "plain", "score": "msp"}  # any other setting: false
_LOWER_IS_BETTER = ("ece", "fpr_at_95", "cost")
_SPREAD_OF_ONE_SEED = 1.0  # points; a single seed has no spread of its own


class Measured(NamedTuple):
    settings: Settings
    paper: float | None
    values: Sequence[float | None]  # one for each seed


@dataclass(frozen=True)
class Claim:
    """The cells that match `ahead` are better than those that match `behind`, or at most `margin`
    worse. A cell matches when it has these settings, or one of those listed."""

    text: str
    ahead: Settings
    behind: Settings
    among: Settings = field(default_factory=dict)  # for both sides
    margin: float = 0

    def check(self, cells: Sequence[Measured]) -> dict[str, Any]:
        ours = self._sides([(cell.settings, cell.values) for cell in cells])
        # The two leads compare only if they cover the same cells.
        shared = cells if ours is None else [cell for cell in cells if None not in cell.values]
        papers = self._sides([(cell.settings, [cell.paper]) for cell in shared])
        found = {"text": self.text, "paper": None if papers is None else _gap(papers)}
        if ours is None:
            return {**found, "gap": None, "spread": None, "verdict": NOT_RUN}
        spread = float(np.sqrt(ours.var(axis=1, ddof=1).sum())) if ours.shape[1] > 1 else None
        lead = _gap(ours) + self.margin
        verdict = HELD if lead > 0 else NOT_HELD
        if abs(lead) <= (_SPREAD_OF_ONE_SEED if spread is None else spread):
            verdict = WITHIN_SPREAD
        return {**found, "gap": _gap(ours), "spread": spread, "verdict": verdict}

    def _sides(self, cells: list[tuple[Settings, Sequence[float | None]]]) -> np.ndarray | None:
        """2 x seeds, higher for better: means over the sets on which both sides have figures."""
        by_sets: dict[str, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for settings, values in cells:
            if None in values:
                continue
            sign = -1 if settings.get("metric") in _LOWER_IS_BETTER else 1
            sets = repr([settings.get(key) for key in ("known", "unknown", "metric")])
            for index, side in enumerate((self.ahead, self.behind)):
                if _matches(settings, {"metric": "auroc", **self.among, **side}):
                    by_sets[sets][index].append(sign * np.array(values))
        paired = [
            [np.mean(side, axis=0) for side in both] for both in by_sets.values() if all(both)
        ]
        return np.mean(paired, axis=0) if paired else None


def _gap(sides: np.ndarray) -> float:
    return float((sides[0] - sides[1]).mean())


def _matches(settings: Settings, wanted: Settings) -> bool:
    return all(
        settings.get(key, _UNSET.get(key, False)) in (one if isinstance(one, list) else [one])
        for key, one in wanted.items()
    )
