"""Arrays in shared memory, which a request refers to instead of carrying their data."""

import math
import mmap
import operator
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.oip import oip_pb2
from lodserve_proto.payload import checked_shape
from lodserve_proto.v1.tensor_pb2 import RegionSpan
from lodserve_proto.wording import byte_size, shown

_FOLDER = Path("/dev/shm")


class SharedArray(NamedTuple):
    """An array, its file, and the requests that register and unregister it with a server."""

    array: Array
    path: Path
    register: oip_pb2.SystemSharedMemoryRegisterRequest
    unregister: oip_pb2.SystemSharedMemoryUnregisterRequest


class SharedArrays:
    """The shared arrays of one client. Any other client sends their data, as for any array."""

    def __init__(self, servers: Sequence[str]) -> None:
        self._servers = servers
        self._addresses: dict[str, range] = {}

    def find(self, data: Array) -> RegionSpan | None:
        """Where a contiguous array lies in shared memory, or None if it lies elsewhere."""
        if self._addresses and data.size:
            start = data.ctypes.data
            # The loop uses a copy, because another thread may add an array meanwhile.
            for name, addresses in self._addresses.copy().items():
                if start in addresses:
                    offset = start - addresses.start
                    return RegionSpan(region=name, offset=offset, byte_size=data.nbytes)
        return None

    @contextmanager
    def create(
        self, shape: int | Iterable[int], dtype: DTypeLike, mode: int
    ) -> Iterator[SharedArray]:
        """Makes an array in a locked file.

        The caller deletes the file once the server has opened it, so that even a crash leaves
        none behind. The lock then tells the server that this process is still alive.
        """
        if len(self._servers) > 1:
            raise InvalidArgumentError(
                f"a shared array needs a client of one server, not of {shown(self._servers)}"
            )
        dimensions, kind = _checked(shape, dtype)
        size = max(math.prod(dimensions) * kind.itemsize, 1)
        path = _FOLDER / f"lodserve-{secrets.token_hex(16)}"
        with ExitStack() as stack:
            try:
                import fcntl  # Windows lacks this module, but can use the rest of the client.

                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                stack.callback(os.close, descriptor)
                stack.callback(path.unlink, missing_ok=True)
                os.fchmod(descriptor, mode)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                # Allocating now makes a full /dev/shm an error here, rather than a SIGBUS later.
                os.posix_fallocate(descriptor, 0, size)
                # The mapping is left to end with the array, because the caller may keep the array.
                array: Array = np.ndarray(dimensions, kind, mmap.mmap(descriptor, size))
            except (OSError, ImportError) as error:
                raise UnavailableError(
                    f"cannot make a shared array of {byte_size(size)} in {_FOLDER}: {error}"
                ) from None
            self._addresses[path.name] = range(array.ctypes.data, array.ctypes.data + size)
            stack.callback(self._addresses.pop, path.name)
            register = oip_pb2.SystemSharedMemoryRegisterRequest(
                name=path.name, key=f"/{path.name}", byte_size=size
            )
            unregister = oip_pb2.SystemSharedMemoryUnregisterRequest(name=path.name)
            yield SharedArray(array, path, register, unregister)


def _checked(
    shape: int | Iterable[int], dtype: DTypeLike
) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
    try:
        given = shape if isinstance(shape, Iterable) else [shape]
        dimensions, kind = [operator.index(extent) for extent in given], np.dtype(dtype)
        if kind in NUMPY_DTYPES.values():
            return checked_shape(dimensions), kind
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        "a shared array needs a shape of integers and a numeric dtype, "
        f"not {shown(shape)} and {shown(dtype)}"
    )
