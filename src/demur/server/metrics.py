"""The server's figures, as Prometheus reads them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from demur.server.watch import RECENT, Watch


def exposition(watch: Watch, queued: int) -> Response:
    return Response(generate_latest(_Figures(watch, queued)), media_type=CONTENT_TYPE_LATEST)


@dataclass
class _Figures(Collector):
    watch: Watch
    queued: int

    def collect(self) -> Iterator[Metric]:
        watch = self.watch
        counters = {
            "images": ("Images, by what became of them.", "outcome", watch.outcomes),
            "named": ("Images that were given each class.", "label", watch.labels),
        }
        for name, (about, key, counts) in counters.items():
            counter = CounterMetricFamily(f"demur_{name}", about, labels=[key])
            for value, count in counts.items():
                counter.add_metric([value], count)
            yield counter
        rate = math.nan if watch.unknown_rate is None else watch.unknown_rate
        gauges = {
            "unknown_rate": (f"The share of the last {RECENT} images that were unknown.", rate),
            "false_alarm": ("The share that is expected.", watch.false_alarm),
            "drift": ("1 while unknown images are too frequent for chance.", watch.alarm.is_raised),
            "drift_evidence": ("The odds against chance.", watch.alarm.evidence),
            "queued": ("Images that wait for an answer.", self.queued),
        }
        for name, (about, figure) in gauges.items():
            yield GaugeMetricFamily(f"demur_{name}", about, figure)
