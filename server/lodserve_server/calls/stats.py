"""Counts of calls. Only the event loop writes them, so they need none of the locks that make
prometheus-client's own histograms cost several times more."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping

from lodserve_proto.codec import Timings

UNKNOWN_TARGET = "(unknown)"

# fmt: off
BOUNDS_SECONDS = (
    0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01,
    0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
)
# fmt: on


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_SECONDS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_SECONDS, seconds)] += 1
        self.sum += seconds


class TargetStats:
    """Only successes are timed, so that quick refusals cannot flatter the percentiles."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.requests: Counter[str] = Counter()
        self.dropped_frames = 0
        self.duration = Histogram()
        self.stages = {stage: Histogram() for stage in Timings._fields}
        self._per_call = (self.duration, *self.stages.values())
        self.steps: defaultdict[str, Histogram] = defaultdict(Histogram)

    def record_steps(self, seconds: Mapping[str, float]) -> None:
        for step, spent in seconds.items():
            self.steps[step].observe(spent)

    def record_success(self, seconds: float, timings: Timings) -> None:
        self.requests["OK"] += 1
        # This is `observe` written out, since every small call would pay for five calls of it.
        for histogram, spent in zip(self._per_call, (seconds, *timings), strict=False):
            histogram.counts[bisect_left(BOUNDS_SECONDS, spent)] += 1
            histogram.sum += spent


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
