"""Ending a stage on time on a machine that has become slower than it was timed."""

import time
from dataclasses import dataclass


@dataclass
class Deadline:
    at: float  # by `time.monotonic`
    least: int  # steps
    planned: int
    _first: tuple[int, float] | None = None

    def steps_in_all(self, done: int) -> int:
        """At the pace since the first call. The steps before it pay for warming up."""
        now = time.monotonic()
        steps, then = self._first = self._first or (done, now)
        if now == then:
            return self.planned
        still = max(0, self.at - now) * (done - steps) / (now - then)
        return int(min(max(done + still, self.least), self.planned))
