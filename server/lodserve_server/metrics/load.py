"""What clients hold of the server."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.calls.backend import Backend


class LoadCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        backend, gate = self._backend, self._backend.gate
        yield GaugeMetricFamily(
            "lodserve_queue_depth", "Jobs that wait for a worker.", backend.scheduler.queue_depth()
        )
        yield GaugeMetricFamily(
            "lodserve_in_flight_requests",
            "Calls that were accepted and are not yet answered.",
            gate.in_flight,
        )
        yield CounterMetricFamily(
            "lodserve_received_bytes", "Bytes of inference requests.", backend.stats.received_bytes
        )
        yield CounterMetricFamily(
            "lodserve_sent_bytes", "Bytes of inference replies.", backend.stats.sent_bytes
        )
        yield GaugeMetricFamily(
            "lodserve_in_flight_bytes", "Requests, outputs and unsent replies.", gate.bytes
        )
        yield GaugeMetricFamily(
            "lodserve_in_flight_limit_bytes", "--max-in-flight-size.", gate.max_bytes
        )
        yield GaugeMetricFamily("lodserve_open_streams", "Inference streams.", gate.streams)
        yield from self._states()
        dropped = CounterMetricFamily(
            "lodserve_dropped_clients", "Calls and streams that were cut off.", labels=["reason"]
        )
        for reason, count in gate.clients.dropped.items():
            dropped.add_metric([reason], count)
        yield dropped
        untraced = CounterMetricFamily(
            "lodserve_dropped_traces", "Calls whose spans were not sent.", labels=["reason"]
        )
        for reason, count in backend.stats.dropped_traces.items():
            untraced.add_metric([reason], count)
        yield untraced

    def _states(self) -> Iterator[Metric]:
        sessions = self._backend.path.sessions
        usage = sessions.usage()
        states = GaugeMetricFamily(
            "lodserve_states", "States that pipelines keep.", labels=["kind"]
        )
        states.add_metric(["session"], usage.sessions)
        states.add_metric(["stream"], usage.streams)
        ended = CounterMetricFamily(
            "lodserve_lost_sessions", "Sessions that the server ended.", labels=["reason"]
        )
        for reason, count in sessions.ended.items():
            ended.add_metric([reason], count)
        size = GaugeMetricFamily("lodserve_state_bytes", "The size of all states.", usage.nbytes)
        yield from (states, size, ended)
