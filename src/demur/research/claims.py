"""What a paper concludes from a table, checked against our cells."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from demur.base.options import names_in
from demur.metrics.detection import share_interval

Settings = dict[str, Any]
HELD, NOT_HELD, WITHIN_SPREAD, NOT_CHECKED = "held", "not held", "within the spread", "not checked"
GROUPS = 20  # of test images, each left out in turn to find the sampling error
_UNSET = {"metric": "auroc", "recipe": "plain", "score": "msp"}  # any other setting: false
_METHOD = (*names_in("method"), "puzzle_label", "recipe")
_LOWER_IS_BETTER = ("ece", "fpr_at_95", "cost")
_CONFIDENCE = 0.95  # one-sided, as a claim is
# Points allowed to a single seed, which has no spread of its own. Noise is like one image many
# times over, so a network catches it or not by luck: `headline`'s seeds deviate by up to 12.
_ONE_SEED, _ONE_SEED_ON_NOISE = 1.0, 20.0
_LEARNT = 0.25  # of the way from chance to no error


class Training(NamedTuple):
    """Whether a network can speak for its method."""

    recipe: str
    accuracy: float  # %, on the known test images
    chance: float  # %, of naming their commonest class
    images: int
    epochs: int | None
    declared_epochs: int | None

    @property
    def obstacle(self) -> str | None:
        surely = 100 * share_interval(self.accuracy / 100 * self.images, self.images)[0]
        if surely < self.chance + _LEARNT * (100 - self.chance):
            return (
                f"a network of the recipe {self.recipe} is not shown to have learnt: "
                f"{self.accuracy:.0f}% of {self.images:,} images are right, where chance is "
                f"{self.chance:.0f}%"
            )
        if self.epochs and self.epochs < (self.declared_epochs or 0):
            return f"{self.recipe} ran {self.epochs} of its {self.declared_epochs} epochs"
        return None


class Reading(NamedTuple):
    """One seed's figure in one cell."""

    value: float
    jackknife: np.ndarray  # the figure without each group, which is the same in every cell
    training: Training


class Measured(NamedTuple):
    settings: Settings
    paper: float | None
    readings: Sequence[Reading | None]  # one for each seed


@dataclass(frozen=True)
class Claim:
    """The cells that match `ahead` are better than those that match `behind`, or at most `margin`
    worse. With a `baseline`, they gain more than `factor` times as much over it. A cell matches
    when it has these settings, or one of those listed."""

    text: str
    ahead: Settings
    behind: Settings
    among: Settings = field(default_factory=dict)  # for every side
    margin: float = 0
    baseline: Settings | None = None
    factor: float = 1
    unless: Settings = field(default_factory=dict)  # on no side

    def __post_init__(self) -> None:
        if (self.baseline is None) != (self.factor == 1):
            raise TypeError("baseline and factor go together")
        sides = [self.among, self.unless, *(side for _, side in self._weighted_sides)]
        if not all(isinstance(side, dict) for side in sides):
            raise TypeError("a side is a table")

    def check(
        self,
        cells: Sequence[Measured],
        name: Callable[[str], str] = str,
        changed: Collection[str] = (),
    ) -> dict[str, Any]:
        """`name` gives a data set's name from its selector. `changed` are the options that replace
        the cells' own."""
        # A side that lacks a cell, as of a network that diverged, would be its survivors' mean.
        ran = [
            sides
            for sides in self._compared(cells)
            if all(all(cell.readings) for side in sides for cell in side)
        ]
        used = [cell for sides in ran for side in sides for cell in side]
        # The two leads compare only if they cover the same cells.
        papers = self._compared([cell for cell in used or cells if cell.paper is not None])
        found: dict[str, Any] = {"text": self.text, "margin": self.margin}
        found["paper"] = float(self._terms(papers, lambda one: one.paper).sum()) if papers else None
        if not ran:
            found |= dict.fromkeys(("gap", "spread", "error", "reach"))
            return {**found, "verdict": NOT_CHECKED, "reason": "one side or both were not run"}
        values = self._terms(ran, lambda one: [reading.value for reading in one.readings])
        without = self._terms(ran, lambda one: [reading.jackknife for reading in one.readings])
        error = math.sqrt((GROUPS - 1) * without.sum(axis=0).mean(axis=0).var())
        trainings = [reading.training for cell in used for reading in cell.readings if reading]
        found["metric"] = used[0].settings.get("metric", "auroc")
        found |= {role: _names(used, role, name) for role in ("known", "unknown")}
        found["accuracy"] = min(one.accuracy for one in trainings)
        reason = next(filter(None, (one.obstacle for one in trainings)), _erased(used, changed))
        one_seed = float(np.mean([_allowance(sides[0][0].settings) for sides in ran]))
        return found | weigh(values, error, one_seed, self.margin, reason)

    @property
    def _weighted_sides(self) -> list[tuple[float, Settings]]:
        sides = [(1.0, self.ahead), (-self.factor, self.behind)]
        return sides if self.baseline is None else [*sides, (self.factor - 1, self.baseline)]

    def _compared(self, cells: Sequence[Measured]) -> list[list[list[Measured]]]:
        """For each pair of sets on which every side has figures, each side's cells."""
        sides = [{"metric": "auroc", **self.among, **side} for _, side in self._weighted_sides]
        by_sets: dict[str, list[Measured]] = defaultdict(list)
        for cell in cells:
            if self.unless and _matches(cell.settings, self.unless):
                continue
            sets = [
                cell.settings.get(key, _UNSET.get(key)) for key in ("known", "unknown", "metric")
            ]
            by_sets[repr(sets)].append(cell)
        found = [
            [[cell for cell in alike if _matches(cell.settings, side)] for side in sides]
            for alike in by_sets.values()
        ]
        return [one for one in found if all(one)]

    def _terms(
        self, compared: list[list[list[Measured]]], read: Callable[[Any], Any]
    ) -> np.ndarray:
        """Each side's weighted mean, higher for better. They add up to the lead."""

        def mean(cells: list[Measured]) -> np.ndarray:
            sign = -1 if cells[0].settings.get("metric") in _LOWER_IS_BETTER else 1
            return sign * np.mean([read(cell) for cell in cells], axis=0)

        means = np.mean([[mean(side) for side in sides] for sides in compared], axis=0)
        return np.stack([w * one for (w, _), one in zip(self._weighted_sides, means, strict=True)])


def weigh(
    terms: np.ndarray, error: float, one_seed: float, margin: float, reason: str | None
) -> dict[str, Any]:
    """The verdict on a lead, from its sides x seeds and its standard error over test images.
    `reach` is how far from nothing the seeds and the choice of images could carry it."""
    gap, seeds = float(terms.sum(axis=0).mean()), terms.shape[1]
    spread, by_seeds = None, one_seed
    if seeds > 1:
        variances = terms.var(axis=1, ddof=1) + 1e-12
        freedom = (seeds - 1) * variances.sum() ** 2 / (variances**2).sum()  # Welch's
        spread = math.sqrt(variances.sum())
        by_seeds = stats.t.ppf(_CONFIDENCE, freedom) * spread / math.sqrt(seeds)
    reach = math.hypot(by_seeds, stats.t.ppf(_CONFIDENCE, GROUPS - 1) * error)
    verdict = HELD if gap + margin > reach else NOT_HELD if gap + margin < -reach else WITHIN_SPREAD
    found = {"gap": gap, "spread": spread, "error": error, "reach": reach}
    return {**found, "verdict": NOT_CHECKED if reason else verdict, "reason": reason}


def selectors(cell: Settings, role: str = "unknown") -> list[str]:
    named = cell.get(role, [])
    return [named] if isinstance(named, str) else list(named)


def _erased(cells: Sequence[Measured], changed: Collection[str]) -> str | None:
    for option in changed:
        if option in _METHOD or len({repr(cell.settings.get(option)) for cell in cells}) > 1:
            return f"{option} was set for every run, which changes what the claim compares"
    return None


def _allowance(cell: Settings) -> float:
    noise = np.mean([one.endswith("-noise") for one in selectors(cell)] or [False])
    return float(_ONE_SEED + noise * (_ONE_SEED_ON_NOISE - _ONE_SEED))


def _names(cells: list[Measured], role: str, name: Callable[[str], str]) -> list[str]:
    return list(
        dict.fromkeys(name(one) for cell in cells for one in selectors(cell.settings, role))
    )


def _matches(settings: Settings, wanted: Settings) -> bool:
    return all(
        settings.get(key, _UNSET.get(key, False)) in (one if isinstance(one, list) else [one])
        for key, one in wanted.items()
    )
