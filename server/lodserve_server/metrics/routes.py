"""The counters of HTTP's routes."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.transports.http.counts import HttpCounts


class RouteCollector(Collector):
    def __init__(self, counts: HttpCounts) -> None:
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        counts, labels = self._counts, ["method", "route"]
        started = CounterMetricFamily(
            "lodserve_http_started", "HTTP requests whose headers arrived.", labels=labels
        )
        handled = CounterMetricFamily(
            "lodserve_http_handled", "HTTP requests that ended.", labels=[*labels, "status"]
        )
        for (route, status), count in dict(counts.handled).items():
            handled.add_metric([*route.split(), str(status)], count)
        for route, count in dict(counts.started).items():
            started.add_metric(route.split(), count)
        yield from (started, handled)
        yield GaugeMetricFamily(
            "lodserve_http_connections", "Open HTTP connections.", counts.connections
        )
