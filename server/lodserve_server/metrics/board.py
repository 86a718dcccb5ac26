"""The causes of slowness, read at each scrape. What the system does not report has no series."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_kernels._native import WorkerStatus
from lodserve_server.machine import sensors
from lodserve_server.machine.topology import read_cores


class BoardCollector(Collector):
    def __init__(
        self, workers: Callable[[], Sequence[WorkerStatus]], root: Path = Path("/")
    ) -> None:
        self._workers = workers
        self._root = root

    def collect(self) -> Iterator[Metric]:
        families = [*self._throttling(), *self._clocks(), self._temperatures(), *self._memory()]
        return (family for family in families if family.samples)

    def _throttling(self) -> Iterator[Metric]:
        if found := sensors.throttling(self._root):
            for name, meaning, value in [
                ("periods", "Periods of the CPU quota that had work.", found.periods),
                ("throttled_periods", "Periods that used up the quota.", found.throttled_periods),
                ("throttled_seconds", "Time stopped by the CPU quota.", found.throttled_seconds),
            ]:
                yield CounterMetricFamily(f"lodserve_cpu_{name}", meaning, value)

    def _clocks(self) -> Iterator[Metric]:
        labels = ["worker", "cpu"]
        now = GaugeMetricFamily(
            "lodserve_worker_clock_hertz", "The clock of each worker's CPU.", labels=labels
        )
        top = GaugeMetricFamily(
            "lodserve_worker_max_clock_hertz", "The top clock of that CPU.", labels=labels
        )
        cpus = {worker.name: worker.cpu for worker in self._workers()}
        top_khz = {core.cpu: core.max_khz for core in read_cores(cpus.values(), self._root)}
        for worker, cpu in cpus.items():
            if hertz := sensors.cpu_clock_hertz(cpu, self._root):
                now.add_metric([worker, str(cpu)], hertz)
            if kilohertz := top_khz.get(cpu):
                top.add_metric([worker, str(cpu)], kilohertz * 1000)
        yield from (now, top)

    def _temperatures(self) -> Metric:
        heat = GaugeMetricFamily(
            "lodserve_temperature_celsius", "Each thermal zone's heat.", labels=["zone", "type"]
        )
        for zone, kind, celsius in sensors.temperatures(self._root):
            heat.add_metric([zone, kind], celsius)
        return heat

    def _memory(self) -> Iterator[Metric]:
        if found := sensors.memory(self._root):
            yield GaugeMetricFamily(
                "lodserve_memory_used_bytes", "Memory in use under the limit.", found.used_bytes
            )
            yield GaugeMetricFamily(
                "lodserve_memory_limit_bytes", "The lowest memory limit.", found.limit_bytes
            )
