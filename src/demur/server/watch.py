"""Whether unknown images have become more frequent."""

from collections import deque
from typing import Any

import numpy as np

from demur.runtime.verdicts import Prediction

RECENT = 500
LEVEL = 0.01
_RISES = (0.03, 0.1, 0.3, 0.8)  # shares of the images that a change might make unknown
_MOST_EVIDENCE = 1e4 / LEVEL


class DriftAlarm:
    """Bets that the unknown rate rose above `usual`, at any time so far and by any of a few steps.

    While it has not, the stake cannot grow on average, so the chance that it ever reaches
    1 / LEVEL is at most LEVEL (Ville's inequality), however often it is read.
    """

    def __init__(self, usual: float) -> None:
        rates = usual + (1 - usual) * np.array(_RISES)
        self.odds = {True: rates / usual, False: (1 - rates) / max(1 - usual, 1e-9)}
        self.stakes, self.seen = np.zeros(len(rates)), 0

    def see(self, is_unknown: bool) -> None:
        self.seen += 1
        # Over all images these sum to 1.
        fresh = (self.seen**-0.25 - (self.seen + 1) ** -0.25) / len(self.stakes)
        # The cap only lowers the stake, and lets the alarm clear soon after a change ends.
        self.stakes = ((self.stakes + fresh) * self.odds[is_unknown]).clip(max=_MOST_EVIDENCE)

    @property
    def evidence(self) -> float:
        return float(self.stakes.sum())

    @property
    def is_raised(self) -> bool:
        return self.evidence >= 1 / LEVEL


class Watch:
    def __init__(self, false_alarm: float, most_false_alarms: float) -> None:
        self.false_alarm = false_alarm
        self.alarm = DriftAlarm(max(false_alarm, most_false_alarms))
        self.recent: deque[bool] = deque(maxlen=RECENT)

    def see(self, row: Prediction) -> None:
        if row.unknown is not None:
            self.recent.append(row.unknown)
            self.alarm.see(row.unknown)

    @property
    def unknown_rate(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def figures(self) -> dict[str, Any]:
        return {
            "images": self.alarm.seen,
            "recent_images": len(self.recent),
            "unknown_rate": self.unknown_rate,
            "drift": self.alarm.is_raised,
            "drift_evidence": self.alarm.evidence,
        }
