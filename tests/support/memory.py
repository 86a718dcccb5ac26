"""Arrays at awkward addresses."""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_PROT_NONE = 0


def guarded(array, *, at_end=True):
    """A copy that touches an unreadable page, so that a read beyond that side of it crashes."""
    page = mmap.PAGESIZE
    span = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    for guard in (0, page + span):
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        assert _libc.mprotect(address, ctypes.c_size_t(page), _PROT_NONE) == 0
    return _copy_into(memory[page + span - array.nbytes if at_end else page :], array)


def unreadable(array):
    """An array of the same shape and dtype, any read of which crashes."""
    memory = mmap.mmap(-1, array.nbytes + 1, prot=_PROT_NONE)
    return np.ndarray(array.shape, array.dtype, memory)


def unaligned(array):
    """A copy at an odd address."""
    return _copy_into(np.empty(array.nbytes + 1, np.uint8)[1:], array)


def _copy_into(memory, array):
    copy = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def peak_resident(pid):
    """The most bytes that a process has ever had in memory."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def anonymous_resident(pid):
    """The bytes that a process has in memory now, without those of mapped files."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
