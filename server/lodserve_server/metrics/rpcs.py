"""The grpc_server_* counters, with the names and labels that go-grpc-prometheus made usual."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.transports.grpc.counts import MethodCounts

_LABELS = ["grpc_type", "grpc_service", "grpc_method"]
_GO_SPELLINGS = {"OK": "OK", "CANCELLED": "Canceled"}


class RpcCollector(Collector):
    def __init__(self, methods: MethodCounts) -> None:
        self._methods = methods

    def collect(self) -> Iterator[Metric]:
        started, received, sent = (
            CounterMetricFamily(f"grpc_server_{name}", meaning, labels=_LABELS)
            for name, meaning in [
                ("started", "RPCs whose headers arrived."),
                ("msg_received", "Messages received."),
                ("msg_sent", "Messages sent."),
            ]
        )
        handled = CounterMetricFamily(
            "grpc_server_handled", "RPCs that ended, by status.", labels=[*_LABELS, "grpc_code"]
        )
        for names, counts in self._methods.items():
            labels = [counts.kind, *names]
            for code, count in dict(counts.handled).items():
                spelling = _GO_SPELLINGS.get(code) or code.title().replace("_", "")
                handled.add_metric([*labels, spelling], count)
            started.add_metric(labels, counts.started)
            received.add_metric(labels, counts.received)
            sent.add_metric(labels, counts.sent)
        yield from (started, handled, received, sent)
