"""What clients hold of the server."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.transports.grpc.traffic import Traffic


class TrafficCollector(Collector):
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def collect(self) -> Iterator[Metric]:
        traffic, admission = self._traffic, self._traffic.path.admission
        yield GaugeMetricFamily(
            "lodserve_in_flight_bytes", "Requests, outputs and unsent replies.", admission.bytes
        )
        yield GaugeMetricFamily(
            "lodserve_in_flight_limit_bytes", "--max-in-flight-size.", admission.max_bytes
        )
        yield GaugeMetricFamily("lodserve_open_streams", "Inference streams.", traffic.streams)
        dropped = CounterMetricFamily(
            "lodserve_dropped_clients", "Calls and streams that were cut off.", labels=["reason"]
        )
        for reason, count in traffic.dropped.items():
            dropped.add_metric([reason], count)
        yield dropped
