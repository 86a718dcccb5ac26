"""The server's own metrics, read when Prometheus scrapes."""

import platform
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lodserve_kernels import isa
from lodserve_kernels._native import Histogram
from lodserve_server.about import version
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.stats import BOUNDS_SECONDS
from lodserve_server.machine.core_plan import format_cpus

_BOUND_LABELS = [*map(str, BOUNDS_SECONDS), "+Inf"]


def add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    buckets = zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True)
    family.add_metric(labels, list(buckets), histogram.sum)


class ServerCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._build = {"version": version(), "isa": isa.current(), "machine": platform.machine()}

    def collect(self) -> Iterator[Metric]:
        yield from self._calls()
        yield from self._workers()
        yield InfoMetricFamily(
            "lodserve_build", "The version and the instruction set.", self._build
        )

    def _calls(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "lodserve_requests", "Calls by target and gRPC status code.", labels=["target", "code"]
        )
        durations = HistogramMetricFamily(
            "lodserve_request_duration_seconds",
            "Time from a received request to its finished reply, for successful calls.",
            labels=["target"],
        )
        stages = HistogramMetricFamily(
            "lodserve_stage_duration_seconds",
            "Time in each stage, for successful calls.",
            labels=["target", "stage"],
        )
        dropped = CounterMetricFamily(
            "lodserve_dropped_frames",
            "Frames of streams dropped for newer ones.",
            labels=["target"],
        )
        # Starting at zero lets rate() see a target's first calls.
        counts = {(target.signature.name, "OK"): 0 for target in self._backend.catalog}
        drops = {name: 0 for name, _ in counts}
        for stats in self._backend.stats.called():
            drops[stats.name] = stats.dropped_frames
            counts |= {(stats.name, code): count for code, count in dict(stats.requests).items()}
            if stats.requests["OK"]:
                add_histogram(durations, [stats.name], stats.duration)
                for stage, histogram in stats.stages.items():
                    add_histogram(stages, [stats.name, stage], histogram)
        for labels, count in counts.items():
            requests.add_metric(labels, count)
        for name, count in drops.items():
            dropped.add_metric([name], count)
        yield from (requests, durations, stages, dropped)

    def _workers(self) -> Iterator[Metric]:
        labels = ["worker", "cpu"]
        busy = CounterMetricFamily(
            "lodserve_worker_busy_seconds",
            "Time that each worker has spent working.",
            labels=labels,
        )
        pinned = GaugeMetricFamily(
            "lodserve_worker_pinned", "1 if the worker runs on its CPU alone.", labels=labels
        )
        stuck = GaugeMetricFamily(
            "lodserve_worker_stuck", "1 if its job has run past --stuck-after.", labels=labels
        )
        for worker in self._backend.cores.pool.workers():
            busy.add_metric([worker.name, str(worker.cpu)], worker.busy_seconds)
            pinned.add_metric([worker.name, str(worker.cpu)], worker.pinned)
            stuck.add_metric(
                [worker.name, str(worker.cpu)], worker.name in self._backend.liveness.stuck
            )
        yield from (busy, pinned, stuck)
        plan = self._backend.cores.plan
        facts = {
            "choice": plan.choice,
            "cpus": format_cpus(core.cpu for core in plan.cores),
            "allowed_cpus": format_cpus(core.cpu for core in plan.allowed),
        }
        yield InfoMetricFamily("lodserve_core_plan", "The cores that were chosen.", facts)
        yield CounterMetricFamily(
            "lodserve_core_plan_changes",
            "New core plans since the start.",
            self._backend.cores.changes,
        )
