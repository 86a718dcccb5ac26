"""The process's own memory, and the tuning of glibc's malloc."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lodserve_server.machine.kernel_files import read_text
from lodserve_server.settings import MIB

_LIBC = ctypes.CDLL(None)
_STATM = Path("/proc/self/statm")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_PR_SET_THP_DISABLE = 41
_LARGEST_KEPT = 32 * MIB
_tuned = threading.Event()
_mapping_lock = threading.Lock()
_mapping_threads = 0


def keep_large_blocks() -> None:
    """Stops glibc from mapping each large message anew: the page faults halve the call rate."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
        # A call holds up to four copies of its message. `release_free_memory` trims the heap later.
        mallopt(_TRIM_THRESHOLD, 256 * MIB)
        # Further arenas unmap their heaps as soon as they are empty, whatever the threshold.
        mallopt(_ARENA_MAX, 1)
        _tuned.set()


def avoid_huge_pages() -> None:
    """A huge page counts whole against a memory limit, even once most of it has been given back."""
    _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


@contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Suspends `keep_large_blocks`, so that a large block goes back to the system when freed."""

    def count(change: int) -> None:
        global _mapping_threads
        with _mapping_lock:
            _mapping_threads += change
            if _tuned.is_set():
                _LIBC.mallopt(_MMAP_THRESHOLD, MIB // 4 if _mapping_threads else _LARGEST_KEPT)

    count(1)
    try:
        yield
    finally:
        count(-1)


def heap_room() -> int:
    """The most bytes of large blocks that `mapping_large_blocks` would leave to the heap.

    glibc fills the heap's gaps before it maps a block.
    """
    if not (_tuned.is_set() and (figures := _mallinfo())):
        return sys.maxsize
    *_, free, _ = figures
    return free


class _Mallinfo(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _mallinfo() -> list[int] | None:
    if not (mallinfo := getattr(_LIBC, "mallinfo2", None)):
        return None
    mallinfo.restype = _Mallinfo
    return list(mallinfo().figures)


def allocated_bytes() -> int | None:
    """The bytes that malloc has handed out. None before glibc 2.33."""
    if not (figures := _mallinfo()):
        return None
    _, _, _, _, mapped, _, _, in_arenas, _, _ = figures
    return mapped + in_arenas


def release_free_memory() -> None:
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


def resident_bytes() -> int | None:
    """The process's anonymous memory in RAM. None if the system does not tell."""
    pages = read_text(_STATM).split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else None


def settled_bytes() -> int:
    """The same once freed blocks have been given back, or 0."""
    release_free_memory()
    return resident_bytes() or 0
