"""Shared memory: the regions that local clients register, and one request's use of them.

A region is an open file that the server reads and writes by copying. It is never mapped, because
its owner may rewrite or shrink it at any moment: values could change after they were checked, or
the server could die of SIGBUS.
"""

import errno
import fcntl
import ipaddress
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from lodserve_proto import errors
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import byte_size, shown, unknown_name
from lodserve_server.settings import Settings

_FOLDER = "/dev/shm"
_MAX_NAME_LENGTH = 255
_MIN_PARALLEL_COPY = 1 << 20

# Copies have their own thread. On the worker pool, a copy could wait behind a model while the event
# loop waits for the copy.
_copier = ThreadPoolExecutor(1, "lodserve-copy")


class Span(NamedTuple):
    """A range of bytes within a region."""

    region: str
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a file in /dev/shm that a client has registered under a name."""

    name: str
    key: str
    offset: int
    size: int
    descriptor: int

    def is_abandoned(self) -> bool:
        """Whether the region's file is deleted and nobody holds a lock on it.

        The Python client deletes the file at once and keeps a lock on it. The lock ends with the
        client's process, so a client that crashes leaves no region behind.
        """
        if os.fstat(self.descriptor).st_nlink:
            return False
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # Another region may lie in the same file.
        return True


class Regions:
    """The registered regions, shared by every protocol. Only the event loop's thread uses it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._regions: dict[str, Region] = {}

    def check_peer(self, peer: str) -> None:
        if not self.settings.shared_memory:
            raise InvalidArgumentError(
                "shared memory is off; start the server with --shared-memory"
            )
        if not _is_local(peer):
            raise errors.UnauthenticatedError(
                "shared memory is open only to callers on a Unix socket or a loopback address, "
                f"not to {shown(unquote(peer))}"
            )

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InvalidArgumentError(
                f"region name {shown(name)} must have 1 to {_MAX_NAME_LENGTH} characters"
            )
        self._drop_abandoned()
        known = self._regions.get(name)
        if known and (known.key, known.offset, known.size) == (key, offset, size):
            return  # gRPC may retry a call, so a repeated registration succeeds.
        try:
            if known:
                raise InvalidArgumentError("the name is taken; unregister it first")
            self._check_room(size)
            self._regions[name] = Region(name, key, offset, size, _open(key, offset, size))
        except errors.LodserveError as error:
            raise error.within(f"region {shown(name)}") from None

    def unregister(self, name: str) -> None:
        """As in Triton, an empty name removes all regions, and an unknown name is not an error."""
        for each in [name] if name else list(self._regions):
            if region := self._regions.pop(each, None):
                os.close(region.descriptor)

    def status(self, name: str) -> list[Region]:
        self._drop_abandoned()
        return [self._named(name)] if name else list(self._regions.values())

    def locate(self, span: Span) -> tuple[int, int]:
        """Returns the span's file descriptor and its position in that file.

        Use both before the next await, because unregistering the region closes the descriptor.
        """
        region = self._named(span.region)
        if span.offset < 0 or span.size < 0 or span.offset + span.size > region.size:
            raise InvalidArgumentError(
                f"offset {span.offset} and byte size {span.size} must lie within "
                f"region {shown(region.name)} ({region.size} bytes)"
            )
        if region.is_abandoned():
            self.unregister(region.name)
            raise errors.NotFoundError(
                f"region {shown(region.name)} is gone: its file {shown(region.key)} was deleted"
            )
        position = region.offset + span.offset
        if os.fstat(region.descriptor).st_size < position + span.size:
            raise _shrunk_error(span)
        return region.descriptor, position

    def _named(self, name: str) -> Region:
        if name not in self._regions:
            raise errors.NotFoundError(unknown_name("region", name, self._regions))
        return self._regions[name]

    def _drop_abandoned(self) -> None:
        for region in list(self._regions.values()):
            if region.is_abandoned():
                self.unregister(region.name)

    def _check_room(self, size: int) -> None:
        most_bytes, most_regions = self.settings.max_shared_size, self.settings.max_shared_regions
        limit = f"--max-shared-size is {byte_size(most_bytes)}"
        if size > most_bytes:
            raise errors.TooLargeError(f"it has {byte_size(size)}, but {limit}")
        taken = sum(region.size for region in self._regions.values())
        if taken + size > most_bytes:
            raise errors.OverloadedError(
                f"it has {byte_size(size)} and other regions have {byte_size(taken)}, but {limit}"
            )
        if len(self._regions) >= most_regions:
            raise errors.OverloadedError(
                f"there is no room for another region (--max-shared-regions {most_regions})"
            )


class RegionAccess:
    """Reads and writes regions for one request, up to --max-message-size in each direction."""

    __slots__ = ("_peer", "_read", "_regions", "_written", "used")

    def __init__(self, regions: Regions, peer: str) -> None:
        self._regions = regions
        self._peer = peer
        self._read = self._written = 0
        self.used = False

    def check(self, span: Span) -> tuple[int, int]:
        if not self.used:
            self._regions.check_peer(self._peer)
            self.used = True
        return self._regions.locate(span)

    def read(self, span: Span) -> memoryview:
        descriptor, position = self.check(span)
        self._read += span.size
        self._check_total("inputs", self._read)
        data = np.empty(span.size, np.uint8).data
        if _copy_from(descriptor, position, data) < span.size:
            raise _shrunk_error(span)
        return data.toreadonly()

    def write(self, span: Span, data: bytes | memoryview) -> None:
        """Writes `data`, which must be flat and may be shorter than the span."""
        descriptor, position = self.check(span)
        if len(data) > span.size:
            raise InvalidArgumentError(
                f"it takes {len(data)} bytes, but has {span.size} in region {shown(span.region)}"
            )
        self._written += len(data)
        self._check_total("outputs", self._written)
        try:
            is_whole = os.pwrite(descriptor, data, position) == len(data)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            is_whole = False
        if not is_whole:
            raise errors.OverloadedError(f"cannot fill region {shown(span.region)}: no space left")

    def _check_total(self, what: str, total: int) -> None:
        limit = self._regions.settings.max_message_size
        if total > limit:
            raise errors.TooLargeError(
                f"the {what} in shared memory take {byte_size(total)}, "
                f"but --max-message-size is {byte_size(limit)}"
            )


def _is_local(peer: str) -> bool:
    scheme, _, address = unquote(peer).partition(":")
    if scheme not in ("ipv4", "ipv6"):
        return scheme in ("unix", "unix-abstract")
    host = ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    return (getattr(host, "ipv4_mapped", None) or host).is_loopback


def _open(key: str, offset: int, size: int) -> int:
    file = key.removeprefix("/")
    if file in ("", ".", "..") or "/" in file or "\0" in file:
        raise InvalidArgumentError(
            f"key {shown(key)} must name a file directly in {_FOLDER}, such as '/frames'"
        )
    try:
        # Without O_NONBLOCK, opening a FIFO or a leased file could block the server.
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(f"{_FOLDER}/{file}", flags)
    except OSError as error:
        reason = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
        raise InvalidArgumentError(
            f"the server cannot open key {shown(key)} in its {_FOLDER}: {reason}"
        ) from None
    found = os.fstat(descriptor)
    if stat.S_ISREG(found.st_mode) and offset + size <= found.st_size:
        return descriptor
    os.close(descriptor)
    if not stat.S_ISREG(found.st_mode):
        raise InvalidArgumentError(f"key {shown(key)} must name a regular file")
    raise InvalidArgumentError(
        f"offset {offset} + byte_size {size} exceeds the size of {shown(key)} ({found.st_size})"
    )


def _shrunk_error(span: Span) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"region {shown(span.region)} has shrunk: "
        f"its file no longer holds {span.size} bytes at offset {span.offset}"
    )


def _copy_from(descriptor: int, position: int, data: memoryview) -> int:
    """Fills `data` from the file, and returns the number of bytes read.

    Two threads share a large copy, because one core cannot saturate the memory bus.
    """
    if len(data) < _MIN_PARALLEL_COPY:
        return os.preadv(descriptor, [data], position)
    half = len(data) // 2
    second = _copier.submit(os.preadv, descriptor, [data[half:]], position + half)
    return os.preadv(descriptor, [data[:half]], position) + second.result()
