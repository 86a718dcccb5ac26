"""Measures the working memory of a model's run, even while other threads allocate."""

import threading
from collections.abc import Callable
from statistics import median_high
from typing import NamedTuple

from lodserve_server.machine.allocator import allocated_bytes, resident_bytes, settled_bytes

# An arena keeps its first few blocks, and a run that fits in them shows no growth.
KEPT_BYTES = 4 << 20
_TRIES = 3
_SAMPLE_SECONDS = 0.001


def bytes_of_run(fill: Callable[[], object], release: Callable[[], object]) -> int:
    """`fill` makes a run that leaves its arena at full size, and `release` shrinks the arena.

    The process's growth during the run is exact, unless other calls add to it. What `release` frees
    is hardly ever disturbed, since it takes no time, but includes pages that the run never touched.
    """
    freed = []
    for _ in range(_TRIES):
        before = settled_bytes()
        fill()
        grown, allocated = (resident_bytes() or 0) - before, allocated_bytes()
        release()
        if allocated is None:
            return max(grown, 0)
        freed.append(max(allocated - (allocated_bytes() or 0), 0))
        if freed[-1] // 3 <= grown <= freed[-1] + KEPT_BYTES:
            return min(grown, freed[-1])
    return median_high(freed)


def peak_of_run(run: Callable[[], object]) -> int:
    """For a runtime that has no arena to shrink: the most that the process grows during `run`.

    Other calls can only add to that growth, so the least of a few tries is the nearest.
    """
    first = _peak_growth(run)
    # A runtime that keeps its buffers grows only in the first run of each shape.
    kept = first.kept
    return max(kept, min(first.peak, *(kept + _peak_growth(run).peak for _ in range(_TRIES - 1))))


class _Growth(NamedTuple):
    peak: int
    kept: int


def _peak_growth(run: Callable[[], object]) -> _Growth:
    before, done = settled_bytes(), threading.Event()
    sizes = [before]

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            sizes.append(resident_bytes() or 0)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run()
    finally:
        done.set()
        sampler.join()
    # The server's heap keeps freed blocks, so the size after the run is usually its peak too.
    peak = max(*sizes, resident_bytes() or 0)
    return _Growth(peak - before, max(settled_bytes() - before, 0))
