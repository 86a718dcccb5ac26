"""What the server's counters must show, from what the callers saw.

An answered call counts exactly. Of a call that was given up, the caller cannot know whether it
arrived, ran or was answered, so it raises only the upper bound of each counter it could reach.
"""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

REQUESTS, DROPPED = "lodserve_requests_total", "lodserve_dropped_frames_total"
STARTED, HANDLED = "grpc_server_started_total", "grpc_server_handled_total"
RECEIVED, SENT = "grpc_server_msg_received_total", "grpc_server_msg_sent_total"
HTTP_STARTED = "lodserve_http_started_total"

_LABELS = {
    REQUESTS: ("target", "code"),
    DROPPED: ("target",),
    HTTP_STARTED: (),
    HANDLED: ("grpc_method", "grpc_code"),
    **dict.fromkeys((STARTED, RECEIVED, SENT), ("grpc_method",)),
    "lodserve_dropped_clients_total": ("reason",),
    # Nothing is ever entered for these, so they must be back at 0.
    "lodserve_in_flight_requests": (),
    "lodserve_in_flight_bytes": (),
    "lodserve_open_streams": (),
    "lodserve_queue_depth": (),
    "lodserve_http_connections": (),
}


class Ledger:
    """A key is a metric's name, then the values of its labels."""

    def __init__(self):
        self.calls = 0
        self._sure = Counter()
        self._possible = Counter()

    def enter(self, *key, count=1):
        self._sure[key] += count

    def allow(self, *key, count=1):
        self._possible[key] += count

    def discrepancies(self, scrape):
        """Only for a server at rest."""
        counts = _counts(scrape)
        for key in sorted({*counts, *self._sure}):
            least, most = self._sure[key], self._sure[key] + self._possible[key]
            if not least <= counts[key] <= most:
                yield f"{key} is {counts[key]}, but should be {least} to {most}"

        def total(*prefix):
            return sum(count for key, count in counts.items() if key[: len(prefix)] == prefix)

        # However a call ended, it ended once.
        for _, method in [key for key in counts if key[0] == STARTED]:
            if (started := total(STARTED, method)) != (handled := total(HANDLED, method)):
                yield f"{started} calls of {method} started, but {handled} ended"
        unary = total(STARTED, "Run") + total(STARTED, "ModelInfer") + total(HTTP_STARTED)
        least, most = (
            unary + total(name, "RunStream") + total(name, "ModelStreamInfer")
            for name in (SENT, RECEIVED)
        )
        if not least <= (requests := total(REQUESTS) + total(DROPPED)) <= most:
            yield f"{requests} requests were counted, but the transports count {least} to {most}"


def _counts(scrape):
    counts, families = Counter(), list(text_string_to_metric_families(scrape))
    assert all(f"# TYPE {name} " in scrape for name in _LABELS), "a metric is missing"
    for sample in (sample for family in families for sample in family.samples):
        if sample.name in _LABELS:
            labels = [sample.labels[label] for label in _LABELS[sample.name]]
            counts[sample.name, *labels] += int(sample.value)
    return counts
