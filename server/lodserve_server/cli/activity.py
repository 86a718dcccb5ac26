"""What a server did between two of its Status replies."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from lodserve_proto.v1.inference_pb2 import StatusResponse, TargetStats
from lodserve_server.cli.terminal import duration
from lodserve_server.transports.documents import percentiles


def percentile_cells(seconds: dict[str, float | None], bounds: Sequence[float]) -> list[str]:
    return [
        "-" if value is None else f"{'≥' * (value >= bounds[-1])}{duration(value)}"
        for value in seconds.values()
    ]


def activity(before: StatusResponse | None, now: StatusResponse) -> dict[str, Any]:
    """Returns the rates and latencies since `before`.

    If `before` is None, or the server has restarted since, they cover the time since its start.
    """
    since_start = before is None or not _is_same_run(before, now)
    start = StatusResponse() if before is None or since_start else before
    seconds = max(now.uptime_seconds - start.uptime_seconds, 1e-9)
    busy = {worker.name: worker.busy_seconds for worker in start.workers}
    earlier = {stats.target: stats for stats in start.targets}
    bounds = now.duration_bounds_seconds
    return {
        "uptime_seconds": now.uptime_seconds,
        "interval_seconds": seconds,
        "since_start": since_start,
        "in_flight": now.in_flight,
        "queue_depth": now.queue_depth,
        "workers": [
            {
                "name": worker.name,
                "cpu": worker.cpu,
                "pinned": worker.pinned,
                "busy_share": min((worker.busy_seconds - busy.get(worker.name, 0)) / seconds, 1),
            }
            for worker in now.workers
        ],
        "targets": [
            _target(earlier.get(stats.target, TargetStats()), stats, seconds, bounds)
            for stats in now.targets
        ],
    }


def _is_same_run(before: StatusResponse, now: StatusResponse) -> bool:
    calls = {stats.target: sum(stats.requests.values()) for stats in now.targets}
    return now.uptime_seconds > before.uptime_seconds and all(
        calls.get(stats.target, 0) >= sum(stats.requests.values()) for stats in before.targets
    )


def _target(
    before: TargetStats, now: TargetStats, seconds: float, bounds: Sequence[float]
) -> dict[str, Any]:
    calls = Counter(dict(now.requests)) - Counter(dict(before.requests))
    pairs = zip_longest(now.duration_counts, before.duration_counts, fillvalue=0)
    return {
        "target": now.target,
        "ok_per_second": calls.pop("OK", 0) / seconds,
        "failed_per_second": {code: count / seconds for code, count in sorted(calls.items())},
        "latency_seconds": percentiles([max(new - old, 0) for new, old in pairs], bounds),
    }
