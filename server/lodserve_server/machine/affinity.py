"""Moves a thread to other cores for a while, without the core keeper taking that for a change."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

_confined: list[int] = []


@contextmanager
def confined_to(cpus: Collection[int], thread_id: int | None = None) -> Iterator[None]:
    """Threads that start in this block inherit `cpus`, and each may use them all.

    ONNX Runtime's own setting for this is a string too short for the cores of a large machine.
    """
    thread_id = thread_id or threading.get_native_id()
    before = os.sched_getaffinity(thread_id)
    _confined.append(thread_id)
    # As with the workers, a system that forbids pinning leaves the threads unpinned.
    with suppress(OSError):
        os.sched_setaffinity(thread_id, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(thread_id, before)
        _confined.remove(thread_id)


def is_confined(thread_id: int) -> bool:
    return thread_id in _confined
