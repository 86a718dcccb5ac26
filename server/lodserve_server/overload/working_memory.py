"""The budget for what pipelines allocate: decoded images, models' runs, and models being loaded.

Each worker has a share that its call never has to wait for. A call that needs more takes it from
the rest. If others hold that, the call gives up all it has, and runs again when its need fits. So
no call holds working memory or a worker while it waits, and calls cannot deadlock.
"""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from lodserve_proto.errors import OverloadedError
from lodserve_proto.wording import byte_size
from lodserve_server.machine import sensors
from lodserve_server.machine.allocator import resident_bytes, settled_bytes
from lodserve_server.pipelines.memory import NoRoomError, Reservation
from lodserve_server.settings import MIB

# This much of the memory is never given out. It is for uploads, the code and estimates' errors.
_HEADROOM_SHARE, _MOST_HEADROOM = 1 / 8, 256 * MIB
# Room is kept for two more uploads like a recent one. gRPC holds each at least twice over.
# A call that has already waited leaves room for only one, or it could never run.
_UPLOAD_COPIES, _UPLOAD_SECONDS = 4, 60
_LEAST_ROOM = 32 * MIB
_WORKERS_SHARE, _MOST_WORKER_BYTES = 1 / 4, 64 * MIB


class Workers(Protocol):
    @property
    def size(self) -> int: ...


class MemoryTakenError(OverloadedError):
    """Other calls hold what this one needs. The scheduler runs it again once `size` bytes fit."""

    size = 0


class Grant(Reservation):
    """One job's working memory. Closing it frees all that it holds."""

    is_load = False
    awaited = 0  # The size that it is waiting for. Only a load waits with its grant open.
    kept = 0  # What a load has added to the size at rest so far.

    def __init__(self, budget: "WorkingMemory", promised: int = 0) -> None:
        """`promised` bytes are kept for it from the start, since it has waited for them."""
        super().__init__()
        self.budget = budget
        self.share = budget.share
        self.promised = promised
        with budget.lock:
            budget.grants.add(self)
            budget.grants_made += 1

    @property
    def beyond_share(self) -> int:
        return max(self.held, self.promised, self.share) - self.share

    @property
    def spare(self) -> int:
        budget = self.budget
        # With plenty of memory, batches may be larger than a share and still never meet.
        plenty = 0 if budget.awaited else budget.room // (4 * max(budget.workers.size, 2))
        return max(max(self.share, plenty) - self.held, 0)

    def resize(self, size: int, what: str) -> None:
        # What a promised grant has held before is still kept for it.
        if size > self.held and size > self.share and size > min(self.promised, self.peak):
            self.budget.extend(self, size, what)
        self.held = size
        if size > self.peak:
            self.peak = size

    def close(self) -> None:
        with self.budget.lock:
            self.budget.grants.discard(self)


class WorkingMemory:
    """Workers and loading threads use it too, unlike the rest of the gate."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.limit = sensors.memory_limit()
        self.headroom = min(int(self.limit * _HEADROOM_SHARE), _MOST_HEADROOM)
        self.lock = threading.RLock()  # A pipeline's finalizer may run while it is held.
        self.grants: set[Grant] = set()
        self.grants_made = 0
        self.loaded_bytes = 0  # All that loads have ever added to the size at rest.
        self.awaited = 0  # The scheduler sets it to the largest need of the calls that wait.
        # The gate sets this once calls can come.
        self.message_bytes: Callable[[], int] | None = None
        self.at_rest = self.room = self.share = 0
        self._upload_bytes, self._upload_until = 0, 0.0
        self._elsewhere = 0  # What other processes take of the limit.
        self._last_elsewhere = self.limit
        self._unexplained = 0  # What this process holds beyond its size at rest and all counts.
        self.refresh(is_idle=True)

    def reserved(self) -> int:
        with self.lock:
            return sum(grant.held for grant in self.grants)

    def messages(self) -> int:
        return self.message_bytes() if self.message_bytes else 0

    def note_upload(self, size: int) -> None:
        now = monotonic()
        if size >= self._upload_bytes or now > self._upload_until:
            self._upload_bytes, self._upload_until = size, now + _UPLOAD_SECONDS

    def is_loading(self) -> bool:
        with self.lock:
            return any(grant.is_load for grant in self.grants)

    def is_tight(self, resident: int) -> bool:
        return resident + self._elsewhere > self.limit - 2 * self.headroom

    def is_nearly_full(self, resident: int) -> bool:
        return resident + self._elsewhere > self.limit - self.headroom // 2

    def room_for_messages(self) -> int:
        """Messages may use part of the headroom, so a large call does not shut small ones out."""
        with self.lock:
            if not (beyond := self.held_by_others()):
                return self.limit
            return self._beside_shares() - beyond + self.headroom // 2

    def refresh(self, *, is_idle: bool) -> None:
        """Looks at what the process takes at rest, and what other processes take beside it."""
        found, resident = sensors.memory(without_cache=True), resident_bytes() or 0
        with self.lock:
            if (is_idle and not self.grants) or resident < self.at_rest:
                self.at_rest, self._unexplained = resident, 0
            # The kernel's figures lag behind one another, so the lower of two readings counts.
            before = self._last_elsewhere
            self._last_elsewhere = max(found.used_bytes - resident, 0) if found else 0
            self._elsewhere = min(before, self._last_elsewhere)
            self.add_at_rest(0)

    def add_at_rest(self, size: int) -> None:
        with self.lock:
            self.at_rest += size
            self.room = max(
                self.limit - self.headroom - self._elsewhere - self.at_rest, _LEAST_ROOM
            )
            share = int(self.room * _WORKERS_SHARE) // max(self.workers.size, 2)
            self.share = min(share, _MOST_WORKER_BYTES)

    def may_start(self, size: int) -> bool:
        """Whether a call that waits for `size` bytes can have them, or would wait in vain."""
        with self.lock:
            taken = self.held_by_others() + self._awaited_by_loads()
            return not taken or size - self.share + taken <= self._free()

    def held_by_others(self, grant: Grant | None = None) -> int:
        """What all grants but this one hold beyond their shares."""
        return sum(each.beyond_share for each in self.grants if each is not grant)

    def extend(self, grant: Grant, size: int, what: str) -> None:
        """Lets a grant hold more than its share, or raises."""
        needs = f"{what} needs {byte_size(size)} of memory"
        with self.lock:
            others = self.held_by_others(grant)
            self._reconcile(size - grant.held + others, is_exact=not self.held_by_others())
            self.check_possible(grant, size, needs)
            # Whoever waits goes first, unless there is room for both.
            if not (grant.promised or grant.is_load):
                others += max(self.awaited - self.share, 0) + self._awaited_by_loads()
            if size - grant.share + others <= self._free(is_last_try=bool(grant.promised)):
                grant.held = size
            elif grant.promised and not others:
                held = byte_size(self.messages() + self._unexplained)
                raise OverloadedError(f"the server is busy: {needs}, but requests hold {held}")
            else:
                error = MemoryTakenError(f"the server is busy: {needs}, which other calls hold")
                error.size = max(size, grant.promised)
                try:
                    raise error
                finally:
                    del error  # The traceback holds this frame, so the variable makes a cycle.

    def check_possible(self, grant: Grant, size: int, needs: str) -> None:
        """Raises if no waiting could help. A reload's old version is about to be freed."""
        with self.lock:
            replaced = sum(each.kept for each in self.grants if each is not grant)
            if size > (most := self._beside_shares() + grant.share + replaced):
                raise NoRoomError(
                    f"{needs} in all, but the server has only {byte_size(most)} for it, "
                    f"of its {byte_size(self.limit)}"
                )

    def _beside_shares(self) -> int:
        """No worker needs its share before calls can come."""
        return self.room - (self.share * self.workers.size if self.message_bytes else 0)

    def _free(self, *, is_last_try: bool = False) -> int:
        counted = max(self.messages() - self.headroom // 4, 0)
        free = self._beside_shares()
        if monotonic() < self._upload_until:
            copies = _UPLOAD_COPIES // 2 if is_last_try else _UPLOAD_COPIES
            free -= min(max(copies * self._upload_bytes - self.headroom // 2, 0), free // 2)
        return free - counted - self._unexplained

    def _awaited_by_loads(self) -> int:
        return sum(max(each.awaited - max(each.held, each.share), 0) for each in self.grants)

    def _reconcile(self, growth: int, *, is_exact: bool) -> None:
        """Compares the counts with what the process really holds, if `growth` might not fit.

        The comparison is exact only while no grant may have large reservations yet to fill.
        """
        if (resident_bytes() or 0) + growth <= self.at_rest + self._beside_shares():
            unexplained = 0
        else:
            # This also frees the heap's spare blocks, which new ones would be mapped on top of.
            resident = settled_bytes()
            self.add_at_rest(min(resident - self.at_rest, 0))
            # A share may be reserved and not yet filled, so it counts by half.
            filled = sum(each.held - min(each.held, each.share) // 2 for each in self.grants)
            unexplained = max(resident - self.at_rest - filled - self.messages(), 0)
        self._unexplained = unexplained if is_exact else max(unexplained, self._unexplained)
