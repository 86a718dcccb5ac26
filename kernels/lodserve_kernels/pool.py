"""The native pool of pinned workers, awaited from an event loop."""

import asyncio
from collections.abc import Callable, Sequence

from lodserve_kernels import _native, isa
from lodserve_kernels._native import Job, WorkerStatus


class Pool:
    """One worker for each (cpu, class) in `cores`, class 0 being the fastest.

    Create, use and close it on one running event loop. `size` (the current number of workers),
    `workers` and `queue_depth` may be read from any thread.
    """

    def __init__(self, cores: Sequence[tuple[int, int]], *, pin: bool) -> None:
        isa.current()
        self._native = _native.Pool(cores, pin)
        self.size = len(cores)
        self._callbacks: dict[Job, Callable[[], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._native.finished_fd(), self.collect)

    def start(
        self,
        work: str | Callable[..., object],
        args: tuple[object, ...],
        timeout: float | None,
        target: str,
        finished: Callable[[], None],
    ) -> Job:
        """Starts a kernel, given by name, or a callable. `finished` is called however it ends."""
        job = Job(work, args, timeout, target)
        self._callbacks[job] = finished  # This can run out of memory, so it precedes the job.
        try:
            self._native.submit(job)
        except BaseException:
            del self._callbacks[job]
            raise
        return job

    def cancel(self, job: Job) -> None:
        self._native.cancel(job)

    async def run(
        self,
        work: str | Callable[..., object],
        args: tuple[object, ...],
        timeout: float | None,
        target: str = "",
    ) -> Job:
        """Starts a job and waits for it. Cancelling the wait cancels the job."""
        finished = asyncio.Event()
        job = self.start(work, args, timeout, target, finished.set)
        try:
            await finished.wait()
        except asyncio.CancelledError:
            self.cancel(job)
            raise
        job.raise_if_failed()
        return job

    def replan(self, cores: Sequence[tuple[int, int]]) -> bool:
        """Moves, adds and retires workers, losing no job. Returns whether any mask changed."""
        try:
            return self._native.replan(cores)
        finally:
            self.size = self._native.size()

    def workers(self) -> list[WorkerStatus]:
        return self._native.workers()

    def queue_depth(self) -> int:
        return self._native.queue_depth()

    def close(self) -> None:
        """Cancels what is left and joins the workers."""
        self._loop.remove_reader(self._native.finished_fd())
        self._native.close()
        self.collect()

    def collect(self) -> None:
        """Calls back for the jobs that have ended. The event loop also does so by itself."""
        while job := self._native.collect():
            self._callbacks.pop(job)()
