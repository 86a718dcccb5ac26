"""The budget for what pipelines allocate: decoded images, models' runs, and models being loaded.

Each worker has a share that its call never has to wait for. A call that needs more takes it from
the rest. If others hold that, the call gives up all it has, and runs again when it is free. So no
call holds memory or a worker while it waits, and calls cannot deadlock.
"""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol, Self

from lodserve_proto.errors import OverloadedError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.machine import sensors
from lodserve_server.machine.allocator import release_free_memory, resident_bytes, settled_bytes
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.settings import MIB

# This much of the memory is never given out. It is for uploads, the code and estimates' errors.
_HEADROOM_SHARE, _MOST_HEADROOM = 1 / 8, 256 * MIB
_WORKERS_SHARE = 1 / 4
_LEAST_WORKER_BYTES, _MOST_WORKER_BYTES = 16 * MIB, 64 * MIB
_LOAD_PATIENCE_SECONDS, _LOAD_POLL_SECONDS = 30, 0.01


class Workers(Protocol):
    @property
    def size(self) -> int: ...


class MemoryTakenError(OverloadedError):
    """Other calls hold what this one needs. The scheduler runs it again once they have ended."""


class WorkingMemory:
    """Workers and loading threads use it too, unlike the rest of the gate."""

    def __init__(self, workers: Workers) -> None:
        self.limit = sensors.memory_limit()
        self.headroom = min(int(self.limit * _HEADROOM_SHARE), _MOST_HEADROOM)
        self.loaded_bytes = 0  # All that loads have ever added to the size at rest.
        # The gate sets this once calls can come.
        self.message_bytes: Callable[[], int] | None = None
        self._workers = workers
        self._lock = threading.RLock()  # A pipeline's finalizer may run while it is held.
        self._open: set[_Grant] = set()
        self._first: _Grant | None = None  # It has waited, so no other may go beyond its share.
        self.is_awaited = False  # The scheduler sets it while a call waits for memory.
        self._at_rest = self._elsewhere = self.room = self._share = 0
        self.refresh(is_idle=True)

    def reserved(self) -> int:
        with self._lock:
            return sum(grant.held for grant in self._open)

    def room_for_messages(self) -> int:
        """Messages may use part of the headroom, so a large call does not shut small ones out."""
        with self._lock:
            if not (beyond := self._beyond_shares()):
                return self.limit
            return self.room - self._all_shares() - beyond + self.headroom // 2

    def refresh(self, *, is_idle: bool) -> None:
        """Looks at what the process takes at rest, and what other processes take beside it."""
        found, resident = sensors.memory(without_cache=True), resident_bytes() or 0
        with self._lock:
            if is_idle and not self._open:
                self._at_rest = resident
            self._elsewhere = max(found.used_bytes - resident, 0) if found else 0
            self._grow_at_rest(0)

    def for_call(self, *, has_waited: bool = False) -> "_Grant":
        """A call that has waited for `is_free` goes before all others."""
        with self._lock:
            grant = _Grant(self)
            self._open.add(grant)
            if has_waited and not self._first:
                self._first = grant
            return grant

    def for_load(self) -> "_Grant":
        self.refresh(is_idle=False)
        with self._lock:
            grant = _LoadGrant(self)
            self._open.add(grant)
            return grant

    def is_free(self) -> bool:
        """Whether nobody holds more than a worker's share."""
        with self._lock:
            return not (self._first or self._beyond_shares())

    def _grow_at_rest(self, size: int) -> None:
        with self._lock:
            self._at_rest += size
            self.room = self.limit - self.headroom - self._elsewhere - self._at_rest
            share = int(self.room * _WORKERS_SHARE) // max(self._workers.size, 2)
            self._share = min(max(share, _LEAST_WORKER_BYTES), _MOST_WORKER_BYTES)

    def _all_shares(self) -> int:
        return self._share * self._workers.size if self.message_bytes else 0

    def _beyond_shares(self, but: "_Grant | None" = None) -> int:
        return sum(max(each.held - each.share, 0) for each in self._open if each is not but)

    def _extend(self, grant: "_Grant", size: int, what: str) -> None:
        """Lets a grant hold more than its share, or raises."""
        with self._lock:
            most = max(self.room - self._all_shares(), 0) + grant.share
            if size > most:
                raise TooLargeError(
                    f"{what} needs {byte_size(size)} of memory in all, but the server has only "
                    f"{byte_size(most)} for it, of its {byte_size(self.limit)}"
                )
            others = self._beyond_shares(but=grant)
            messages = self.message_bytes() if self.message_bytes else 0
            needs = f"{what} needs {byte_size(size)} of memory"
            fits = size + others + messages <= most + self.headroom // 4
            is_first = self._first is grant
            if is_first and not (fits or others):
                held = byte_size(messages)
                raise OverloadedError(f"the server is busy: {needs}, but requests hold {held}")
            if not fits or (not is_first and (self._first or self.is_awaited)):
                raise MemoryTakenError(f"the server is busy: {needs}, which other calls hold")
            growth, grant.held = size - grant.held, size
        # Freed blocks stay resident, and a large block would be mapped on top of them.
        if (resident_bytes() or 0) + growth > self._at_rest + self.room - self._all_shares():
            release_free_memory()


class _Grant(Reservation):
    """One job's working memory. Closing it frees all that it holds."""

    def __init__(self, budget: WorkingMemory) -> None:
        super().__init__()
        self._budget = budget
        self.share = budget._share

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def spare(self) -> int:
        budget = self._budget
        # With plenty of memory, batches may be larger than a share and still never meet.
        plenty = 0 if budget.is_awaited else budget.room // (4 * max(budget._workers.size, 2))
        return max(max(budget._share, plenty) - self.held, 0)

    def resize(self, size: int, what: str) -> None:
        if size > self.held and size > self.share:
            self._budget._extend(self, size, what)
        self.held = size
        if size > self.peak:
            self.peak = size

    def close(self) -> None:
        with self._budget._lock:
            self._budget._open.discard(self)
            if self._budget._first is self:
                self._budget._first = None


class _LoadGrant(_Grant):
    """A load has no worker to free and cannot begin again, so it waits on its own thread."""

    def resize(self, size: int, what: str) -> None:
        budget, give_up = self._budget, time.monotonic() + _LOAD_PATIENCE_SECONDS
        try:
            while True:
                try:
                    return super().resize(size, what)
                except OverloadedError:
                    if time.monotonic() > give_up:
                        raise
                with budget._lock:
                    budget._first = budget._first or self
                time.sleep(_LOAD_POLL_SECONDS)
        finally:
            with budget._lock:
                if budget._first is self:
                    budget._first = None

    def keep(self, size: int, owner: object) -> int:
        budget = self._budget
        # A Python step's memory is known only now. Other calls' growth must not count against it.
        size = min(size, max(settled_bytes() - budget._at_rest - self._of_calls(), self.held))
        if size > self.held:
            self.resize(size, "loading its steps")
        with budget._lock:
            budget._grow_at_rest(size)
            budget.loaded_bytes += size
            self.held = 0
        weakref.finalize(owner, budget._grow_at_rest, -size).atexit = False
        return size

    def _of_calls(self) -> int:
        messages = self._budget.message_bytes
        return self._budget.reserved() - self.held + (messages() if messages else 0)
