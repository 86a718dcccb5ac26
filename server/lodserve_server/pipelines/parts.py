"""Spreads the independent parts of a step, such as images or lines, over the idle workers."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from lodserve_kernels._native import run_parts, stop_if_cancelled
from lodserve_proto.errors import OverloadedError
from lodserve_server.pipelines.memory import NoRoomError, Reservation
from lodserve_server.pipelines.step import Run

_Result = TypeVar("_Result")


def map_parts(
    work: Callable[[int, Run], _Result], costs: Sequence[int], run: Run, *, spread: bool = True
) -> list[_Result]:
    """Calls `work` with the index of each of `costs`, which compare the parts' times.

    Only a `latency` call spreads its parts. The memory that a part keeps stays taken from `run`.
    """
    results = _spread(work, costs, run) if spread and run.has_all_cores and len(costs) > 1 else {}
    for index in range(len(costs)):
        if index not in results:
            stop_if_cancelled()
            results[index] = work(index, run)
    return [results[index] for index in range(len(costs))]


def _spread(
    work: Callable[[int, Run], _Result], costs: Sequence[int], run: Run
) -> dict[int, _Result]:
    """Leaves out the parts that find no memory beside the others, since they may fit alone."""
    # The longest parts go first, so that the workers end together.
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    results: dict[int, _Result] = {}
    running: dict[int, Run] = {}
    lock, is_short = threading.Lock(), threading.Event()

    def run_part(position: int) -> None:
        if is_short.is_set():
            return
        index, memory = order[position], _PartMemory(run.memory, lock)
        running[index] = replace(
            run, memory=memory, interrupt=None, has_all_cores=False, is_part=True
        )
        try:
            results[index] = work(index, running[index])
        except (NoRoomError, OverloadedError):
            is_short.set()
            memory.resize(0, "")
        finally:
            del running[index]

    def interrupt() -> None:
        for part in running.copy().values():
            part.stop()

    run.interrupt = interrupt
    try:
        run_parts(len(order), run_part)
    finally:
        run.interrupt = None
    return results


class _PartMemory(Reservation):
    """Counts one part's own bytes, and takes them from a reservation that other parts share."""

    def __init__(self, whole: Reservation, lock: threading.Lock) -> None:
        super().__init__()
        self._whole = whole
        self._lock = lock

    @property
    def spare(self) -> int:
        return self._whole.spare

    def resize(self, size: int, what: str) -> None:
        with self._lock:
            self._whole.take(size - self.held, what)
        super().resize(size, what)
