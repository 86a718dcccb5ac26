"""When each part of a call took place, for the log and for traces."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from lodserve_proto.codec import Timings
from lodserve_proto.errors import LodserveError
from lodserve_server.calls.tasks import Task
from lodserve_server.context import CallContext


class Stage(NamedTuple):
    """Its times are those of `perf_counter`."""

    name: str
    started: float
    ended: float


class CallRecord(NamedTuple):
    """A call or a frame that has ended. It has either `timings` or an `error`."""

    call: CallContext
    target: str
    ended: float
    stages: Sequence[Stage]  # Only those that it reached.
    timings: Timings | None
    error: LodserveError | None

    def stage_seconds(self) -> dict[str, float]:
        """A reply's own timings count, since they leave a pause out of the compute stage."""
        spent = {name: ended - started for name, started, ended in self.stages}
        return spent | self.timings._asdict() if self.timings else spent


# An observer runs on the event loop. It must not block, raise or keep the record's call.
Observer: TypeAlias = Callable[[CallRecord], None]


class Progress(NamedTuple):
    """How far a call came: when its decoding began, its task, and when its encoding began."""

    decoding: float | None = None
    task: Task | None = None
    encoding: float | None = None

    def stages(self, call: CallContext, ended: float) -> list[Stage]:
        stages = [Stage("receive", call.arrived, self.decoding or ended)]
        if self.decoding:
            stages.append(
                Stage("decode", self.decoding, self.task.submitted if self.task else ended)
            )
        if self.task:
            stages += _work_stages(call, self.task.submitted, ended)
        if self.encoding:
            stages.append(Stage("encode", self.encoding, ended))
        return stages


def _work_stages(call: CallContext, submitted: float, ended: float) -> list[Stage]:
    if not call.compute_seconds:
        return [Stage("queue", submitted, ended)]
    first = submitted + call.queue_seconds
    last = first + call.compute_seconds
    if steps := call.step_times:
        # A run that paused began earlier than its sum of waits says.
        first, last = min(first, steps[0].started), max(last, steps[-1].ended or steps[-1].started)
    return [Stage("queue", submitted, first), Stage("compute", first, min(last, ended))]
