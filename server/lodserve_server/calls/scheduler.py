"""Decides which call runs next, and with which others.

Every task waits here, and the pool gets a job only when a worker is free for it. So the order can
still change, a waiting frame can still be dropped, and a batch can still grow.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from lodserve_kernels.pool import Pool
from lodserve_server.calls.fair_queue import FairQueue, Settle
from lodserve_server.calls.tasks import BatchRule, Cores, Job, Task
from lodserve_server.context import CallContext
from lodserve_server.overload.working_memory import MemoryTakenError, WorkingMemory

_NEWEST_WEIGHT = 0.1
_USUAL_FACTOR = 2
# A job is overdue once it has run for this time, and for this many times its expected time. It
# then keeps only its own worker, so that a hung step cannot hold up the other cores.
_OVERDUE_SECONDS, _OVERDUE_FACTOR = 1.0, 4
_RECHECK_SECONDS = 0.1


@dataclass(slots=True)
class _TargetLoad:
    tasks: int = 0  # Waiting or running.
    seconds: float = 1e-4  # A running mean of the worker time that one call takes.


@dataclass(slots=True)
class _Gathering:
    """The waiting tasks of one batch rule. They may start once they fill a batch, or are due."""

    timer: asyncio.TimerHandle
    tasks: int = 0
    items: int = 0
    is_due: bool = False


class Scheduler:
    """A stream is one flow of the fair queue, and so are a connection's calls to one target."""

    def __init__(self, pool: Pool, memory: WorkingMemory) -> None:
        self._pool = pool
        self._memory = memory
        self._awaiting_memory: dict[Task, int] = {}  # With the bytes that each needs.
        self._queue = FairQueue[Task]()
        self._running: set[Job] = set()
        self._loads: defaultdict[str, _TargetLoad] = defaultdict(_TargetLoad)
        self._gatherings: dict[BatchRule, _Gathering] = {}
        self._recheck: asyncio.TimerHandle | None = None

    def queue_depth(self) -> int:
        """Any thread may ask."""
        return len(self._queue.waiting)

    def expected_wait(self, target: str, call: CallContext) -> float:
        """The seconds that a new call would wait, counting only the work that goes before it."""
        workers = self._pool.size
        # A target's first calls always pass, or a wrong estimate would never be corrected.
        if self._loads[target].tasks < workers:
            return 0.0
        wait = self._queue.seconds_ahead(call.caller, call.stream or target) / workers
        if len(self._running) >= workers:
            end = min(each.started + each.expected_seconds for each in self._running)
            wait += max(end - perf_counter(), 0)
        return wait

    def submit(self, task: Task, on_done: Callable[[], object]) -> None:
        """Calls `on_done` once the task has run or failed, unless it is cancelled.

        That can happen inside another task's `submit`, so `on_done` must not use the scheduler.
        """
        if len(self._running) >= self._pool.size:
            self._pool.collect()  # Short jobs often end before the event loop hears of it.
        task.on_done = on_done
        call, target, rule = task.call, task.stats.name, task.batch_rule
        load = self._loads[target]
        load.tasks += 1
        task.submitted = perf_counter()
        if self._may_skip_queue(task):
            self._start([task], ())
            return
        self._queue.add(task, call.caller, call.stream or target, load.seconds)
        if rule:
            if rule not in self._gatherings:
                loop = asyncio.get_running_loop()
                timer = loop.call_later(rule.max_wait_seconds, self._end_wait, rule)
                self._gatherings[rule] = _Gathering(timer)
            self._gatherings[rule].tasks += 1
            self._gatherings[rule].items += task.items
        self.dispatch()

    def is_waiting(self, task: Task) -> bool:
        """Whether its work has yet to begin."""
        return task in self._queue.waiting and not task.is_paused

    def cancel(self, task: Task) -> None:
        """A job stops once all its tasks are cancelled. A Python step runs on, on its worker."""
        task.end(is_cancelled=True)
        task.error = None
        if task in self._queue.waiting:
            self._queue.remove(task)
            self._leave_gathering(task)
            self._end_wait_for_memory(task)
            if task.batch_rule:
                # A newer frame may replace this one at once, and must not begin the wait again.
                asyncio.get_running_loop().call_soon(self._end_gathering_if_empty, task.batch_rule)
            self._loads[task.stats.name].tasks -= 1
            self.dispatch()  # The task may have been holding others back.
        elif job := task.job:
            task.job = None
            if not any(other.job for other in job.tasks):
                self._pool.cancel(job.native)
                job.interrupt()

    def dispatch(self) -> None:
        """Starts what can start. Call it when the pool's size has changed."""
        while (
            len(self._running) < self._pool.size and self._queue.waiting and (task := self._next())
        ):
            self._start(*self._take_batch(task))

    def _may_skip_queue(self, task: Task) -> bool:
        """With the cores that it needs free and nobody waiting, there are no turns to take."""
        if self._queue.waiting:
            return False
        if task.cores is Cores.ANY:
            return len(self._running) < self._pool.size
        return not (self._running or task.batch_rule) and task.may_start(self._pool.size)

    def _next(self) -> Task | None:
        held_back = False
        for task in self._queue:
            if task.cores is Cores.ANY:
                return task
            if held_back or not self._is_ready(task):
                continue
            if not self._must_wait_for_cores(task):
                return task
            held_back = True  # Later tasks would take the cores that this one is waiting for.
        if (held_back or self._awaiting_memory) and not self._recheck:
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._retry)
        return None

    def _is_ready(self, task: Task) -> bool:
        if not task.may_start(self._pool.size):
            return False
        if (size := self._awaiting_memory.get(task)) and not self._memory.may_start(size):
            return False
        if rule := task.batch_rule:
            gathering = self._gatherings[rule]
            if not gathering.is_due and gathering.items < rule.max_items:
                return False
        # A model on all the cores has one set of threads, which two calls would only compete for.
        return task.cores is not Cores.ALL or not any(
            each.cores is Cores.ALL and each.target == task.stats.name for each in self._running
        )

    def _must_wait_for_cores(self, task: Task) -> bool:
        now = perf_counter()
        return any(
            each.cores is not Cores.ANY
            and Cores.ALL in (each.cores, task.cores)
            and now - each.started < max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * each.expected_seconds)
            for each in self._running
        )

    def _wait_for_memory(self, task: Task, size: int) -> None:
        """Puts a task back whose run stopped for lack of memory. It will run alone."""
        call, target = task.call, task.stats.name
        task.error = task.batch_rule = None
        self._loads[target].tasks += 1
        self._queue.add(task, call.caller, call.stream or target, self._loads[target].seconds)
        self._awaiting_memory[task] = size
        self._memory.awaited = max(self._memory.awaited, size)

    def _resume_later(self, task: Task) -> None:
        """Puts a paused task back, ahead of the later frames that will have to wait for it."""
        call, target = task.call, task.stats.name
        self._loads[target].tasks += 1
        self._queue.add(task, call.caller, call.stream or target, 0.0, first=True)

    def _end_wait_for_memory(self, task: Task) -> int:
        size = self._awaiting_memory.pop(task, 0)
        self._memory.awaited = max(self._awaiting_memory.values(), default=0)
        return size

    def _retry(self) -> None:
        self._recheck = None
        self.dispatch()

    def _end_wait(self, rule: BatchRule) -> None:
        self._gatherings[rule].is_due = True
        self.dispatch()

    def _leave_gathering(self, task: Task) -> None:
        if rule := task.batch_rule:
            gathering = self._gatherings[rule]
            gathering.tasks -= 1
            gathering.items -= task.items

    def _end_gathering_if_empty(self, rule: BatchRule) -> None:
        if rule in self._gatherings and not self._gatherings[rule].tasks:
            self._gatherings.pop(rule).timer.cancel()

    def _take_batch(self, first: Task) -> tuple[list[Task], list[Settle]]:
        """Takes a task from the queue, and in turn those that can share its job."""
        tasks, settlements = [first], [self._queue.take(first)]
        if rule := first.batch_rule:
            room = rule.max_items - first.items
            while other := next(
                (each for each in self._queue if each.batch_rule == rule and each.items <= room),
                None,
            ):
                tasks.append(other)
                settlements.append(self._queue.take(other))
                room -= other.items
            for task in tasks:
                self._leave_gathering(task)
            self._end_gathering_if_empty(rule)
        return tasks, settlements

    def _start(self, tasks: list[Task], settlements: Sequence[Settle]) -> None:
        first, now = tasks[0], perf_counter()
        target = first.stats.name
        load = self._loads[target]
        workers = self._pool.size if first.cores is Cores.ALL else 1
        # A batch runs until the last of its calls is cancelled.
        deadline = first.call.deadline if len(tasks) == 1 else None
        promised = self._end_wait_for_memory(first) if self._awaiting_memory else 0
        job = None
        try:
            job = first.job_type(tasks, self._memory, promised)
            finished = partial(self._finish, job, settlements, workers)
            timeout = deadline and deadline - now
            job.native = self._pool.start(*job.work(), timeout, target, finished)
        except Exception as error:  # Such as a MemoryError.
            if job:
                job.close()
            load.tasks -= len(tasks)
            _fail(tasks, error)
            for task in tasks:
                asyncio.get_running_loop().call_soon(task.end)
            return
        for task in tasks:
            task.job = job
        job.started, job.expected_seconds = now, load.seconds * len(tasks) / workers
        self._running.add(job)

    def _finish(self, job: Job, settlements: Sequence[Settle], workers: int) -> None:
        self._running.remove(job)
        native, load = job.native, self._loads[job.target]
        load.tasks -= len(job.tasks)
        # The worker counts as taken until now, so the hand-overs are part of a call's cost.
        seconds = (perf_counter() - job.started) * workers / len(job.tasks)
        for settle in settlements:
            # A usual call is charged the mean, or shares would depend on which cores callers got.
            is_usual = load.seconds / _USUAL_FACTOR < seconds < load.seconds * _USUAL_FACTOR
            settle(load.seconds if is_usual else seconds)
        try:
            job.finish()
        except Exception as error:
            _fail(job.tasks, error)
        done = []
        for task in job.tasks:
            if not task.job:
                task.error = None  # Nobody will take the error of a cancelled task.
            elif task.error and isinstance(task.error, MemoryTakenError):
                self._wait_for_memory(task, task.error.size)
            elif task.is_paused and not task.error:
                task.call.compute_seconds += native.compute_seconds
                self._resume_later(task)
            else:
                call, earlier = task.call, task.call.compute_seconds
                call.queue_seconds = job.started - task.submitted + native.queue_seconds - earlier
                call.compute_seconds += native.compute_seconds
                done.append(task)
                if not task.error:
                    load.seconds += (seconds + earlier * workers - load.seconds) * _NEWEST_WEIGHT
            task.job = None
        if self._queue.waiting:
            self.dispatch()
        elif settlements:
            self._queue.forgive()
        for task in done:  # Replies are encoded only once the worker has its next job.
            task.end()


def _fail(tasks: Sequence[Task], error: Exception) -> None:
    # A copy has no traceback, which would lead back to the tasks and keep them in a cycle.
    for task in tasks:
        task.error = copy(error)
