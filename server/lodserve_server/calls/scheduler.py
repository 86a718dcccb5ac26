"""Decides when a pipeline's call goes to the pool, and with which others.

Calls wait here rather than in the pool's queue, so an operator's call never waits for more than the
pipelines that are already running.
"""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from time import perf_counter

from lodserve_kernels.pool import Pool
from lodserve_proto.tensor import Tensor
from lodserve_server.calls.stats import CallStats
from lodserve_server.pipelines import batches
from lodserve_server.pipelines.pipeline import Pipeline, PipelineCall
from lodserve_server.pipelines.step import Run

_STOP_POLL_SECONDS = 0.002


@dataclass(slots=True)
class Spent:
    queue_seconds: float
    compute_seconds: float


class Scheduler:
    def __init__(self, pool: Pool, stats: CallStats) -> None:
        self._pool = pool
        self._stats = stats
        self._cores = _CoreBudget(pool)
        self._open: dict[Hashable, _Batch] = {}
        self._waiting: set[_Batch] = set()

    def queue_depth(self) -> int:
        return sum(len(batch.calls) for batch in list(self._waiting))

    def follow_pool(self) -> None:
        """Call it once the pool's size has changed."""
        self._cores.hand_out()

    async def run(self, call: PipelineCall) -> Spent:
        """Fills in the call's outputs. Work stops once every call of its batch is cancelled."""
        arrived = perf_counter()
        batch = self._join(call)
        try:
            await asyncio.shield(batch.task)
        except asyncio.CancelledError:
            batch.leave(call)
            raise
        if call in batch.errors:
            raise batch.errors.pop(call)
        return Spent(batch.started - arrived, batch.finished - batch.started)

    def _join(self, call: PipelineCall) -> "_Batch":
        pipeline, batching = call.pipeline, call.pipeline.batching
        joins = batching and batching.allows(call.arguments)
        items = batches.count_items(pipeline.signature, call.arguments) if joins else None
        if batching is None or items is None or items >= batching.max_size:
            batch = _Batch(pipeline)
            batch.full.set()
            key = None
        else:
            key = (pipeline, batches.joining_key(pipeline.signature, call.arguments))
            waiting = self._open.get(key)
            if waiting and waiting.calls and waiting.size + items <= batching.max_size:
                waiting.add(call, items)
                return waiting
            if waiting:
                waiting.full.set()
            batch = self._open[key] = _Batch(pipeline)
        batch.add(call, items or 0)
        self._waiting.add(batch)
        batch.task = asyncio.create_task(self._drive(batch, key))
        batch.task.add_done_callback(lambda _: self._finish(batch, key))
        return batch

    async def _drive(self, batch: "_Batch", key: Hashable) -> None:
        pipeline, name = batch.pipeline, batch.pipeline.signature.name
        if pipeline.batching and not batch.full.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(batch.full.wait(), pipeline.batching.max_wait_seconds)
        # The batch stays open while it waits for a core.
        async with self._cores.take(everything=pipeline.latency):
            self._close(batch, key)
            try:
                await self._pool.run(batch.execute, (dict(batch.calls),), None, name)
            except asyncio.CancelledError:
                await batch.stop()
                raise
        stats = self._stats.of(name)
        for seconds in batch.step_seconds:
            stats.record_steps(seconds)

    def _finish(self, batch: "_Batch", key: Hashable) -> None:
        self._close(batch, key)
        # Tracebacks lead back to the batch, so these would keep its requests in a cycle.
        del batch.task
        batch.errors = {call: batch.errors[call] for call in batch.calls if call in batch.errors}

    def _close(self, batch: "_Batch", key: Hashable) -> None:
        self._waiting.discard(batch)
        if self._open.get(key) is batch:
            del self._open[key]


class _Batch:
    task: asyncio.Task[None]  # Until it is done.

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.calls: dict[PipelineCall, int] = {}  # With their numbers of items.
        self.full = asyncio.Event()
        self.errors: dict[PipelineCall, Exception] = {}
        self.step_seconds: list[dict[str, float]] = []
        self.started = self.finished = 0.0
        self._current: Run | None = None

    @property
    def size(self) -> int:
        return sum(self.calls.values())

    def add(self, call: PipelineCall, items: int) -> None:
        self.calls[call] = items
        if self.pipeline.batching and self.size >= self.pipeline.batching.max_size:
            self.full.set()

    def leave(self, call: PipelineCall) -> None:
        del self.calls[call]
        self.errors.pop(call, None)
        if not self.calls and hasattr(self, "task"):
            self.task.cancel()

    async def stop(self) -> None:
        """Once its job is cancelled. A Python step runs on, and its core is not free until then."""
        while run := self._current:
            if interrupt := run.interrupt:
                interrupt()
            await asyncio.sleep(_STOP_POLL_SECONDS)

    def execute(self, calls: dict[PipelineCall, int]) -> None:
        """On a worker."""
        self.started = perf_counter()
        if len(calls) == 1 or not self._run_together(calls):
            for call in calls:
                try:
                    if call in self.calls:
                        call.outputs = self._run(Run(call.arguments))
                except Exception as error:
                    if call in self.calls:
                        self.errors[call] = error
        self.finished = perf_counter()

    def _run_together(self, calls: dict[PipelineCall, int]) -> bool:
        try:
            joined = batches.join(self.pipeline.signature, [call.arguments for call in calls])
            results = batches.split(self._run(Run(joined)), list(calls.values()))
        except Exception:
            return False  # Running each alone finds the one at fault.
        for call, outputs in zip(calls, results, strict=True):
            call.outputs = outputs
        return True

    def _run(self, run: Run) -> dict[str, Tensor]:
        self._current = run
        try:
            outputs = self.pipeline.run(run)
        finally:
            self._current = None
        self.step_seconds.append(run.step_seconds)
        return outputs


class _CoreBudget:
    """Hands out cores in order of arrival: one to a call, or all of them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # Each turn, with whether it takes every core.
        self._waiting: dict[asyncio.Future[None], bool] = {}
        self._running: dict[asyncio.Future[None], bool] = {}

    @asynccontextmanager
    async def take(self, *, everything: bool) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        try:
            self._waiting[turn] = everything
            self.hand_out()
            await turn
            yield
        finally:
            self._waiting.pop(turn, None)
            self._running.pop(turn, None)
            self.hand_out()

    def hand_out(self) -> None:
        while self._waiting:
            turn, everything = next(iter(self._waiting.items()))
            if not turn.cancelled():
                alone = everything or any(self._running.values())
                if len(self._running) >= (1 if alone else self._pool.size):
                    return
                self._running[turn] = everything
                turn.set_result(None)
            del self._waiting[turn]
