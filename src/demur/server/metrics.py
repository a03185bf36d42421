"""The server's figures, as Prometheus reads them."""

import math
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.exposition import choose_encoder
from starlette.responses import Response

from demur.runtime.verdicts import Prediction
from demur.server.watch import RECENT, Watch


class Metrics:
    def __init__(self, classes: Sequence[str], watch: Watch, queued: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.images = Counter(
            "demur_images", "Images, by what became of them.", ["outcome"], registry=registry
        )
        self.named = Counter(
            "demur_named", "Images that were given each class.", ["label"], registry=registry
        )
        # A series that starts at its first event hides that event from `rate()`.
        for outcome in ("named", "unknown", "unsure", "unreadable"):
            self.images.labels(outcome)
        for name in classes:
            self.named.labels(name)

        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            Gauge(f"demur_{name}", about, registry=registry).set_function(read)

        gauge(
            "unknown_rate",
            f"The share of the last {RECENT} images that were unknown.",
            lambda: math.nan if watch.unknown_rate is None else watch.unknown_rate,
        )
        gauge("false_alarm", "The share that is expected.", lambda: watch.false_alarm)
        gauge("drift", "1 while unknown images are too frequent.", lambda: watch.alarm.is_raised)
        gauge("drift_evidence", "The odds against chance.", lambda: watch.alarm.evidence)
        gauge("queued", "Images that wait for an answer.", queued)

    def count(self, row: Prediction) -> None:
        if row.label is not None:
            self.named.labels(row.label).inc()
        outcome = "unknown" if row.unknown else "unsure" if row.unsure else "named"
        self.images.labels("unreadable" if row.error else outcome).inc()

    def exposition(self, accept: str) -> Response:
        encode, content_type = choose_encoder(accept)
        return Response(encode(self.registry), media_type=content_type)
