"""A pipeline's calls as tasks of the scheduler, and a batch of them as one job."""

import traceback
from collections.abc import Callable, Sequence
from typing import cast

from lodserve_proto.tensor import Tensor
from lodserve_server.calls.stats import TargetStats
from lodserve_server.calls.tasks import BatchRule, Cores, Job, Task
from lodserve_server.calls.turns import Turn
from lodserve_server.context import CallContext
from lodserve_server.overload.gate import Ticket
from lodserve_server.overload.working_memory import Grant, WorkingMemory
from lodserve_server.pipelines import batches
from lodserve_server.pipelines.pipeline import PipelineCall
from lodserve_server.pipelines.step import Run

# For each worker, this many frames of one state may have begun and not had their turn.
_FRAMES_AHEAD = 2


class _Batch(Job):
    """One or more calls of a pipeline, which run as one Python job with its kernels inline."""

    def __init__(
        self, tasks: Sequence["PipelineTask"], memory: WorkingMemory, promised: int
    ) -> None:
        super().__init__(tasks, memory, promised)
        self._memory = Grant(memory, promised)
        self._tasks = tasks
        self._pipeline, self._stats = tasks[0].work.pipeline, tasks[0].stats
        self._current: Run | None = None
        self._step_seconds: list[dict[str, float]] = []

    def work(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._execute, (self._tasks,)

    def interrupt(self) -> None:
        if run := self._current:
            run.stop()

    def close(self) -> None:
        self._memory.close()

    def finish(self) -> None:
        self.close()
        native = self.native
        del self.native  # It holds a method of this job, a cycle that would keep the requests.
        for seconds in self._step_seconds:
            self._stats.record_steps(seconds)
        native.raise_if_failed()

    def _execute(self, tasks: Sequence["PipelineTask"]) -> None:
        """Runs on a worker."""
        if len(tasks) > 1 and self._run_together(tasks):
            return
        for task in tasks:
            try:
                if task.on_done:
                    task.work.outputs = self._run(task.next_run(self._memory))
            except Exception as error:
                task.error = error

    def _run_together(self, tasks: Sequence["PipelineTask"]) -> bool:
        try:
            given = [value for task in tasks for value in task.work.arguments.values()]
            size = sum(value.data.nbytes for value in given if isinstance(value, Tensor))
            self._memory.take(size, "joining the batch")
            joined = batches.join(self._pipeline.signature, [t.work.arguments for t in tasks])
            outputs = self._run(Run(joined, [task.call for task in tasks], self._memory))
            results = batches.split(outputs, [task.items for task in tasks])
        except Exception:
            self._memory.resize(0, "")
            return False  # Running each call alone finds the one at fault.
        for task, own in zip(tasks, results, strict=True):
            task.work.outputs = own
        return True

    def _run(self, run: Run) -> dict[str, Tensor]:
        self._current, held = run, self._memory.held
        try:
            outputs = self._pipeline.run(run)
            size = sum(tensor.data.nbytes for tensor in outputs.values())
            self._memory.take(size, "copying the outputs into the reply")
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the steps' values.
            self._memory.resize(held, "")
            raise
        finally:
            self._current = None
        if run.paused is None:
            self._step_seconds.append(run.step_seconds)
        return outputs


class PipelineTask(Task):
    job_type = _Batch
    work: PipelineCall

    def __init__(
        self, work: PipelineCall, args: tuple[object, ...], call: CallContext, stats: TargetStats
    ) -> None:
        super().__init__(work, args, call, stats)
        pipeline, batching = work.pipeline, work.pipeline.batching
        self.cores = Cores.ALL if pipeline.latency else Cores.ONE
        if batching and batching.allows(work.arguments):
            items = batches.count_items(pipeline, work.arguments)
            if items is not None and items < batching.max_size:
                key = pipeline, batches.joining_key(pipeline.signature, work.arguments)
                self.batch_rule = BatchRule(key, batching.max_size, batching.max_wait_seconds)
                self.items = items

    def next_run(self, memory: Grant) -> Run:
        return Run(self.work.arguments, [self.call], memory)


class _StatefulJob(_Batch):
    def finish(self) -> None:
        try:
            super().finish()
        finally:
            cast(StatefulTask, self.tasks[0]).end_job()


class StatefulTask(PipelineTask):
    """A frame of a stream or session. Ahead of its turn, it pauses and frees its worker."""

    job_type = _StatefulJob

    def __init__(self, work: PipelineCall, ticket: Ticket, stats: TargetStats, turn: Turn) -> None:
        super().__init__(work, (), ticket.call, stats)
        self._ticket = ticket
        self._turn = turn
        self._run: Run | None = None

    def end(self, *, is_cancelled: bool = False) -> None:
        if self.on_done:
            self._turn.close()
        super().end(is_cancelled=is_cancelled)

    def may_start(self, workers: int) -> bool:
        return self._turn.is_among_first(1 if self.is_paused else _FRAMES_AHEAD * workers)

    def next_run(self, memory: Grant) -> Run:
        self._run = self._run or Run(self.work.arguments, [self.call], turn=self._turn)
        self._run.memory = memory
        return self._run

    def end_job(self) -> None:
        run = self._run
        self.is_paused = bool(run and run.paused is not None and self.on_done)
        if run and self.is_paused and not self.error:
            # As working memory, these bytes could keep the earlier frame from ever running.
            self._ticket.add(self.work.pipeline.paused_bytes(run))
        else:
            self._run, self.is_paused = None, False
