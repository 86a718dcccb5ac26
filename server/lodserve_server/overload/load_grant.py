"""The working memory of a pipeline's load, which runs on a thread of its own."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lodserve_proto.errors import CancelledError
from lodserve_proto.wording import byte_size
from lodserve_server.machine.allocator import resident_bytes, settled_bytes
from lodserve_server.overload.working_memory import Grant, MemoryTakenError, WorkingMemory
from lodserve_server.pipelines.memory import NoRoomError

_PATIENCE_SECONDS = 30
_KEPT_SHARE_OF_PEAK = 0.6
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.002


class LoadGrant(Grant):
    """A load has no worker to free and cannot begin again, so it waits for what it needs."""

    is_load = True

    def __init__(self, budget: WorkingMemory, abandoned: threading.Event) -> None:
        budget.refresh(is_idle=False)
        super().__init__(budget)
        self._abandoned = abandoned
        self._is_first = len(budget.grants) == 1
        self._number = budget.grants_made

    def resize(self, size: int, what: str) -> None:
        give_up = time.monotonic() + _PATIENCE_SECONDS
        try:
            while True:
                if size > self.held and self._abandoned.is_set():
                    raise CancelledError("a newer load has taken over")
                try:
                    return super().resize(size, what)
                except MemoryTakenError:
                    if time.monotonic() > give_up:
                        raise
                # If only requests are in the way, their calls must be able to run and free them.
                with self.budget.lock:
                    self.awaited = size if self.budget.held_by_others(self) else 0
                time.sleep(_POLL_SECONDS)
        finally:
            self.awaited = 0

    def keep(self, size: int, owner: object) -> int:
        budget = self.budget
        if not (self._is_first and self._number == budget.grants_made):
            # Other calls have changed the process's size too, so the files are the better guide.
            of_calls = budget.reserved() - self.held + budget.messages()
            grown = min(size, settled_bytes() - budget.at_rest - of_calls)
            size = int(self.held * _KEPT_SHARE_OF_PEAK) or max(grown, 0)
        # What a Python step's file allocates is known only now.
        budget.check_possible(self, size, f"its steps take {byte_size(size)} of memory")
        with budget.lock:
            budget.add_at_rest(size)
            budget.loaded_bytes += size
            self.held, self.kept = 0, size
        weakref.finalize(owner, budget.add_at_rest, -size).atexit = False
        return size

    @contextmanager
    def watching(self, interrupt: Callable[[], None], what: str) -> Iterator[None]:
        done, ran_out = threading.Event(), threading.Event()

        def watch() -> None:
            is_full = self.budget.is_nearly_full
            while not done.wait(_WATCH_SECONDS):
                if is_full(resident_bytes() or 0) and is_full(settled_bytes()):
                    ran_out.set()
                    interrupt()

        watcher = threading.Thread(target=watch, name="lodserve-watch")
        watcher.start()
        try:
            yield
        except Exception:
            if not ran_out.is_set():
                raise
        finally:
            done.set()
            watcher.join()
        if ran_out.is_set():
            limit = byte_size(self.budget.limit)
            raise NoRoomError(f"{what} needs more memory than the server has left of its {limit}")
