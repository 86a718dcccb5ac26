"""Counts of calls. Only the event loop writes them, so they need none of the locks that make
prometheus-client's own histograms cost several times more."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

from lodserve_kernels._native import Histogram
from lodserve_proto.codec import Timings

UNKNOWN_TARGET = "(unknown)"

# fmt: off
BOUNDS_SECONDS = (
    0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01,
    0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
)
# fmt: on

_new_histogram = partial(Histogram, BOUNDS_SECONDS)


class TargetStats:
    """Only successes are timed, so that quick refusals cannot flatter the percentiles."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.requests: Counter[str] = Counter()
        self.dropped_frames = 0
        self.duration = _new_histogram()
        self.stages = {stage: _new_histogram() for stage in Timings._fields}
        self.steps: defaultdict[str, Histogram] = defaultdict(_new_histogram)

    def record_steps(self, seconds: Mapping[str, float]) -> None:
        for step, spent in seconds.items():
            self.steps[step].observe(spent)

    def record_success(self, seconds: float, timings: Timings) -> None:
        self.requests["OK"] += 1
        self.duration.observe(seconds)
        decode, queue, compute, encode = self.stages.values()
        decode.observe(timings.decode)
        queue.observe(timings.queue)
        compute.observe(timings.compute)
        encode.observe(timings.encode)


class CallStats:
    def __init__(self) -> None:
        self.dropped_traces = {"queue_full": 0, "export_failed": 0}
        self.unknown = TargetStats(UNKNOWN_TARGET)
        self.received_bytes = 0
        self.sent_bytes = 0
        self._targets: dict[str, TargetStats] = {}

    def of(self, target: str) -> TargetStats:
        return self._targets.get(target) or self._targets.setdefault(target, TargetStats(target))

    def called(self) -> list[TargetStats]:
        """A snapshot that any thread may take."""
        return [stats for stats in [*self._targets.values(), self.unknown] if stats.requests]
