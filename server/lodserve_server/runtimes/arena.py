"""Measures the working memory of a model's run, even while other threads allocate."""

from collections.abc import Callable
from statistics import median_high

from lodserve_server.machine.allocator import allocated_bytes, resident_bytes, settled_bytes

# An arena keeps its first few blocks, and a run that fits in them shows no growth.
KEPT_BYTES = 4 << 20
_TRIES = 3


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
