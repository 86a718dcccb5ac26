"""What the scheduler deals in: a task is one call's work, and a job is what one worker runs."""

import asyncio
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

from lodserve_server.calls.stats import TargetStats
from lodserve_server.context import CallContext


class Cores(enum.Enum):
    """What a task needs before it can start."""

    ANY = "any free worker"
    ONE = "a free worker, while no other job has all the cores"
    ALL = "all the cores, but for those that tasks of ANY take"


class BatchRule(NamedTuple):
    """Tasks with equal rules may share a job."""

    key: Hashable
    max_items: int
    max_wait_seconds: float


class Task:
    """An operator's call, which runs a kernel. Other kinds of target have subclasses."""

    cores = Cores.ANY
    batch_rule: BatchRule | None = None
    items = 1  # Its part of a batch's `max_items`.
    error: Exception | None = None
    job: "Job | None" = None  # While it runs.

    def __init__(
        self, work: Any, args: tuple[object, ...], call: CallContext, stats: TargetStats
    ) -> None:
        self.work = work
        self.args = args
        self.call = call
        self.stats = stats
        self.submitted = 0.0
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def job_for(self, tasks: Sequence[Self]) -> "Job":
        """`tasks` are this one and the others of its batch."""
        return Job(tasks, self.work, self.args)

    def raise_if_failed(self) -> None:
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None  # The traceback leads back to this task, which would make a cycle.


class Job:
    """The pool calls `work`, a kernel's name or a function, with `args`."""

    def __init__(
        self, tasks: Sequence[Task], work: str | Callable[..., object], args: tuple[object, ...]
    ) -> None:
        self.tasks = list(tasks)  # A task that is cancelled leaves the list.
        self.work = work
        self.args = args

    def interrupt(self) -> None:
        """Stops work that does not look for the pool's cancellation itself."""

    def finish(self) -> None:
        """Called on the event loop once the worker is done."""
