"""What the report's slider shows: the counts that each `--false-alarm` value would give."""

from typing import Any

import numpy as np

from demur.report.charts import COLOURS
from demur.report.findings import Findings
from demur.runtime.verdicts import Verdicts

_BINS = 48
_STOPS = 400
# Two digits each, the roundest first.
_RATES = [
    float(f"{digits}e-{power}")
    for digits in sorted(range(10, 100), key=lambda digits: (digits % 10 > 0, digits % 5 > 0))
    for power in (2, 3, 4)
]


def slider(findings: Findings) -> dict[str, Any]:
    """Counts, not the scores themselves, so that the page stays small."""
    own = np.array(findings.thresholds)
    origins = own if len(own) > 1 else np.zeros(1)  # each class's scores count from its threshold

    def margins(verdicts: Verdicts[np.ndarray]) -> np.ndarray:
        return verdicts.score - origins[verdicts.guess if len(own) > 1 else 0]

    series = [(group.name, group.verdicts) for group in (findings.known, *findings.unknown)]
    if (is_fresh := findings.is_fresh) is not None:
        name, known = series[0]
        seen = f"{name} (these set the threshold, so they flatter it)", known
        series[0] = (name, known.rows(is_fresh)) if is_fresh.any() else seen
    if findings.left_out and findings.unknown:
        series[1:] = [("left-out classes", Verdicts.joined([one for _, one in series[1:]]))]
    scores = [margins(verdicts).astype(np.float64) for _, verdicts in series]
    rates = _rates_by_place(findings, origins)
    start = next(iter(rates))
    low, high = np.quantile(np.concatenate(scores), [0.002, 0.99])
    low, high = min(low, start), max(high, start, np.quantile(scores[0], 0.99))
    step = max(high - low, 1e-9) / _STOPS
    first = int(np.ceil((start - low) / step))
    edges = np.linspace(start - first * step, start + (_STOPS + 1 - first) * step, _BINS + 1)
    return {
        "stops": _STOPS + 1,
        "start": first,
        "points": [
            {"rate": rate, "stop": (place - edges[0]) / step} for place, rate in rates.items()
        ],
        "series": [
            {
                "name": name,
                "colour": COLOURS[index % len(COLOURS)],
                "total": len(values),
                "flagged": [int((verdicts.p_value <= rate).sum()) for rate in rates.values()],
                "bins": np.histogram(values.clip(edges[0], edges[-1]), edges)[0].tolist(),
            }
            for index, ((name, verdicts), values) in enumerate(zip(series, scores, strict=True))
        ],
    }


def _rates_by_place(findings: Findings, origins: np.ndarray) -> dict[float, float]:
    """The model's own rate comes first."""
    calibration, rates = findings.calibration, dict[float, float]()
    for rate in (findings.false_alarm, *_RATES):
        if rate >= calibration.least_false_alarm:
            rates.setdefault(float(np.mean(calibration.thresholds(rate) - origins)), rate)
    return rates
