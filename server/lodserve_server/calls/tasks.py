"""What the scheduler deals in: a task is one call's work, and a job is what one worker runs."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from lodserve_kernels._native import Job as NativeJob
from lodserve_server.calls.stats import TargetStats
from lodserve_server.context import CallContext
from lodserve_server.overload.working_memory import WorkingMemory


class Cores(enum.Enum):
    """What a task needs before it can start."""

    ANY = "any free worker"
    ONE = "a free worker, while no other job has all the cores"
    ALL = "all the cores; only operators may run beside it"


class BatchRule(NamedTuple):
    """Tasks with equal rules may share a job."""

    key: Hashable
    max_items: int
    max_wait_seconds: float


class Job:
    """What one worker runs. This class runs the kernel of one task."""

    # The scheduler sets these as it starts the job.
    native: NativeJob
    started: float
    expected_seconds: float

    def __init__(self, tasks: Sequence["Task"], memory: WorkingMemory, promised: int) -> None:
        """A kernel takes no working memory, since the gate has counted its buffers."""
        first = tasks[0]
        self.tasks = tasks
        self.target = first.stats.name
        self.cores = first.cores

    def work(self) -> tuple[str | Callable[..., object], tuple[object, ...]]:
        """A kernel's name or a function, and its arguments."""
        return self.tasks[0].work, self.tasks[0].args

    def interrupt(self) -> None:
        """Stops work that does not look for the pool's cancellation itself."""

    def close(self) -> None:
        """Frees what the job holds. `finish` does so too."""

    def finish(self) -> None:
        """Called on the event loop once the worker is done. Raises if the whole job failed."""
        self.native.raise_if_failed()


class Task:
    """An operator's call, which runs a kernel. Other kinds of target have subclasses."""

    job_type: Callable[[Sequence[Any], WorkingMemory, int], Job] = Job
    cores = Cores.ANY
    batch_rule: BatchRule | None = None
    items = 1  # Its part of a batch's `max_items`.
    error: Exception | None = None
    job: Job | None = None  # Set while it runs and is not cancelled.
    is_paused = False  # Its job has ended before its work, which another job will resume.
    # The scheduler calls this once the task has run or failed. Ending or cancelling it clears this.
    on_done: Callable[[], object] | None = None

    def __init__(
        self, work: Any, args: tuple[object, ...], call: CallContext, stats: TargetStats
    ) -> None:
        self.work = work
        self.args = args
        self.call = call
        self.stats = stats
        self.submitted = 0.0

    def may_start(self, workers: int) -> bool:
        """Whether it need not wait for other tasks. One that can use any core is never asked."""
        return True

    def end(self, *, is_cancelled: bool = False) -> None:
        on_done, self.on_done = self.on_done, None
        if on_done and not is_cancelled:
            on_done()

    def take_error(self) -> Exception:
        """The error's traceback will lead back to this task, so the task must not keep it."""
        error, self.error = self.error, None
        assert error
        return error
