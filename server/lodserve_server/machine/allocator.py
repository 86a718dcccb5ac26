"""The process's own memory, and the tuning of glibc's malloc."""

import ctypes
import mmap
from pathlib import Path

from lodserve_server.machine.kernel_files import read_text
from lodserve_server.settings import MIB

_LIBC = ctypes.CDLL(None)
_STATM = Path("/proc/self/statm")


def keep_large_blocks() -> None:
    """Stops glibc from mapping each large message anew: the page faults halve the call rate."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(mmap_threshold, 32 * MIB)
        # A call holds up to four copies of its message. `release_free_memory` trims the heap later.
        mallopt(trim_threshold, 256 * MIB)
        # Further arenas unmap their heaps as soon as they are empty, whatever the threshold.
        mallopt(arena_max, 1)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def allocated_bytes() -> int | None:
    """The bytes that malloc has handed out. None before glibc 2.33."""
    if not (mallinfo := getattr(_LIBC, "mallinfo2", None)):
        return None
    mallinfo.restype = _Mallinfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().figures
    return int(mapped + in_arenas)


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
