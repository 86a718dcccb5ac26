"""Moves a thread to other cores for a while, without the core keeper taking that for a change."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

_confined: list[int] = []
_confining = threading.Lock()


@contextmanager
def confined_to(cpus: Collection[int], thread_id: int | None = None) -> Iterator[None]:
    """Threads that start in this block inherit `cpus`, and each may use them all.

    ONNX Runtime's own setting for this is a string too short for the cores of a large machine.
    """
    thread_id = thread_id or threading.get_native_id()
    before = os.sched_getaffinity(thread_id)
    with _confining:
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


@contextmanager
def confined_threads() -> Iterator[set[int]]:
    """Gives their ids. No other thread joins them until the block ends."""
    with _confining:
        yield set(_confined)
