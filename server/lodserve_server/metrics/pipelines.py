"""The state of each pipeline's folder, and the time of its steps."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.calls.stats import CallStats
from lodserve_server.calls.watcher import PipelineState
from lodserve_server.metrics.collector import add_histogram


class PipelineCollector(Collector):
    def __init__(self, states: Mapping[str, PipelineState], stats: CallStats) -> None:
        self._states = states
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily(
            "lodserve_pipeline_ready", "1 if some version of it serves.", labels=["target"]
        )
        broken = GaugeMetricFamily(
            "lodserve_pipeline_broken", "1 if its folder failed to load.", labels=["target"]
        )
        info = GaugeMetricFamily(
            "lodserve_pipeline_info", "1 for the version that serves.", labels=["target", "version"]
        )
        memory = GaugeMetricFamily(
            "lodserve_pipeline_memory_bytes",
            "What it holds once loaded, and what its dry run reserved.",
            labels=["target", "kind"],
        )
        for state in list(self._states.values()):
            ready.add_metric([state.name], state.loaded_at is not None)
            broken.add_metric([state.name], bool(state.error))
            if state.version:
                info.add_metric([state.name, state.version], 1)
                memory.add_metric([state.name, "resident"], state.footprint.resident_bytes)
                memory.add_metric([state.name, "working"], state.footprint.working_bytes)
        steps = HistogramMetricFamily(
            "lodserve_step_duration_seconds",
            "Time in each step of a pipeline, once for each batch.",
            labels=["target", "step"],
        )
        for stats in self._stats.called():
            for step, histogram in list(stats.steps.items()):
                add_histogram(steps, [stats.name, step], histogram)
        yield from (ready, broken, info, memory, steps)
