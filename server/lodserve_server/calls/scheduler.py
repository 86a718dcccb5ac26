"""Decides which call runs next, and with which others.

Every task waits here, and the pool gets a job only when a worker is free for it. So the order can
still change, a waiting frame can still be dropped, and a batch can still grow.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from lodserve_kernels._native import Job as NativeJob
from lodserve_kernels.pool import Pool
from lodserve_server.calls.fair_queue import FairQueue
from lodserve_server.calls.tasks import BatchRule, Cores, Job, Task
from lodserve_server.context import CallContext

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


@dataclass(slots=True)
class _Running:
    native: NativeJob
    first: Task
    settlements: list[Callable[[float], None]]  # One for each task that the job began with.
    tasks: list[Task]
    started: float
    expected_seconds: float


class Scheduler:
    """A stream is one flow of the fair queue, and so are a connection's calls to one target."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queue = FairQueue[Task]()
        self._running: dict[Job, _Running] = {}
        self._loads: defaultdict[str, _TargetLoad] = defaultdict(_TargetLoad)
        self._gatherings: dict[BatchRule, _Gathering] = {}
        self._recheck: asyncio.TimerHandle | None = None

    def queue_depth(self) -> int:
        """Any thread may ask."""
        return len(self._queue)

    def expected_wait(self, target: str, call: CallContext) -> float:
        """The seconds that a new call would wait, counting only the work that goes before it."""
        workers = self._pool.size
        # A target's first calls always pass, or a wrong estimate would never be corrected.
        if self._loads[target].tasks < workers:
            return 0.0
        wait = self._queue.seconds_ahead(call.caller, call.stream or target) / workers
        if len(self._running) >= workers:
            end = min(each.started + each.expected_seconds for each in self._running.values())
            wait += max(end - perf_counter(), 0)
        return wait

    def submit(self, task: Task) -> None:
        """The task's `done` is resolved once it has run or failed, unless it is cancelled."""
        call, target = task.call, task.stats.name
        load = self._loads[target]
        task.submitted = perf_counter()
        self._queue.add(task, call.caller, call.stream or target, load.seconds)
        load.tasks += 1
        if rule := task.batch_rule:
            if rule not in self._gatherings:
                loop = asyncio.get_running_loop()
                timer = loop.call_later(rule.max_wait_seconds, self._end_wait, rule)
                self._gatherings[rule] = _Gathering(timer)
            self._gatherings[rule].tasks += 1
            self._gatherings[rule].items += task.items
        self.dispatch()

    def is_waiting(self, task: Task) -> bool:
        return task in self._queue

    def cancel(self, task: Task) -> None:
        """A job stops once all its tasks are cancelled. A Python step runs on, on its worker."""
        task.done.cancel()
        task.error = None
        if task in self._queue:
            self._queue.remove(task)
            self._leave_gathering(task)
            self._loads[task.stats.name].tasks -= 1
            self.dispatch()  # The task may have been holding others back.
        elif job := task.job:
            task.job = None
            job.tasks.remove(task)
            if not job.tasks:
                self._pool.cancel(self._running[job].native)
                job.interrupt()

    def dispatch(self) -> None:
        """Starts what can start. Call it when the pool's size has changed."""
        while len(self._running) < self._pool.size and self._queue and (task := self._next()):
            self._start(task)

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
        if held_back and not self._recheck:
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._retry)
        return None

    def _is_ready(self, task: Task) -> bool:
        if rule := task.batch_rule:
            gathering = self._gatherings[rule]
            if not gathering.is_due and gathering.items < rule.max_items:
                return False
        # A model on all the cores has one set of threads, which two calls would only compete for.
        return task.cores is not Cores.ALL or not any(
            each.first.cores is Cores.ALL and each.first.stats is task.stats
            for each in self._running.values()
        )

    def _must_wait_for_cores(self, task: Task) -> bool:
        now = perf_counter()
        return any(
            each.first.cores is not Cores.ANY
            and Cores.ALL in (each.first.cores, task.cores)
            and now - each.started < max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * each.expected_seconds)
            for each in self._running.values()
        )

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
            if not gathering.tasks:
                self._gatherings.pop(rule).timer.cancel()

    def _start(self, first: Task) -> None:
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
        target = first.stats.name
        load = self._loads[target]
        # A batch runs until the last of its calls is cancelled.
        timeout = first.call.time_left() if len(tasks) == 1 else None
        try:
            job = first.job_for(tasks)
            native = self._pool.start(
                job.work, job.args, timeout, target, partial(self._finish, job)
            )
        except Exception as error:  # Such as a MemoryError.
            load.tasks -= len(tasks)
            _resolve(tasks, error)
            return
        for task in tasks:
            task.job = job
        expected = load.seconds * len(tasks) / self._workers_of(first)
        self._running[job] = _Running(native, first, settlements, tasks, perf_counter(), expected)

    def _finish(self, job: Job) -> None:
        running = self._running.pop(job)
        native, tasks = running.native, running.tasks
        job.finish()
        # The worker counts as taken until now, so the hand-overs are part of a call's cost.
        seconds = (perf_counter() - running.started) * self._workers_of(running.first) / len(tasks)
        load = self._loads[running.first.stats.name]
        # A usual call is charged the mean, or callers' shares would depend on the cores they got.
        is_usual = load.seconds / _USUAL_FACTOR < seconds < load.seconds * _USUAL_FACTOR
        for settle in running.settlements:
            settle(load.seconds if is_usual else seconds)
        for task in tasks:
            if not task.job:
                task.error = None  # Nobody will take the error of a cancelled task.
            task.job = None
            task.call.queue_seconds = running.started - task.submitted + native.queue_seconds
            task.call.compute_seconds = native.compute_seconds
        load.tasks -= len(tasks)
        try:
            native.raise_if_failed()
        except Exception as error:
            _resolve(job.tasks, error)
        else:
            if job.tasks:
                load.seconds += (seconds - load.seconds) * _NEWEST_WEIGHT
            _resolve(job.tasks)
        self.dispatch()

    def _workers_of(self, task: Task) -> int:
        return self._pool.size if task.cores is Cores.ALL else 1


def _resolve(tasks: list[Task], error: Exception | None = None) -> None:
    for task in tasks:
        if not task.done.done():
            # Each call adds its target's name to its error, so calls cannot share one.
            task.error = task.error or (error if len(tasks) == 1 else copy(error))
            task.done.set_result(None)
