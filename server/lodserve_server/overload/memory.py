"""How short of memory the process is."""

import asyncio
import enum

from lodserve_server.machine.allocator import allocated_bytes, release_free_memory, resident_bytes
from lodserve_server.machine.sensors import memory_limit
from lodserve_server.overload.working_memory import WorkingMemory
from lodserve_server.pipelines.metered_model import release_idle_memory
from lodserve_server.settings import MIB

# Less growth than this can come from one legal message, or from the allocator's own slack.
_LEAST_ROOM = 128 * MIB
_LEAST_FREE = 16 * MIB
_TIDY_SECONDS = 5
_FILLED_SHARE = 0.9  # Of a reservation, which is an upper bound.

SHORT_OF_MEMORY = "the server is busy: uploads and calls fill its memory (--max-in-flight-size)"


class Pressure(enum.IntEnum):
    NONE = 0
    HIGH = 1
    SEVERE = 2
    CRITICAL = 3


class MemoryGauge:
    """Watches the whole process grow from its size at rest.

    Uploads cannot be counted: gRPC tells neither the size of a message that is arriving, nor how
    much of it has come. Working memory that has been reserved does not count as growth.
    """

    def __init__(self, max_in_flight: int | None, working: WorkingMemory) -> None:
        self.working = working
        self._loaded = working.loaded_bytes
        self._reserved = 0
        self._is_loading = False
        self._limit = memory_limit()
        # gRPC's copies of a message take up to twice its size again.
        self.max_in_flight = max_in_flight or self._limit // 4
        self._room = max(self.max_in_flight, _LEAST_ROOM)
        self._last_resident = 0
        self._at_rest = self._without_streams = self._latest = self._resident()
        self._outside_heap = self._at_rest - (allocated_bytes() or 0)
        self._needs_blocks = False

    def note_large_message(self, size: int) -> None:
        self.working.note_upload(size)
        self._needs_blocks = True

    async def keep_tidy(self) -> None:
        """Gives freed blocks back now and then, or the process would stay at its largest size."""
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            if not self._needs_blocks:
                release_idle_memory()
                release_free_memory()
            if self.working.loaded_bytes:
                self.working.refresh(is_idle=not self._needs_blocks)
            self._needs_blocks = False

    def read(self, *, quiet: bool, streaming: bool) -> Pressure:
        """What stays in use while all is `quiet`, such as a new model, is the size at rest.

        While `streaming`, it may be unfinished frames instead, so it still counts towards CRITICAL.
        """
        self._reserved, self._is_loading = self.working.reserved(), self.working.is_loading()
        loaded, self._loaded = self.working.loaded_bytes - self._loaded, self.working.loaded_bytes
        self._at_rest += loaded
        self._without_streams += loaded
        before, used = self._latest, self._used()
        # Other threads go on meanwhile, so the larger of two readings counts.
        self._reserved = max(self._reserved, self.working.reserved())
        self._latest = used
        if quiet and not self._reserved and used - before < MIB and self._pressure(used):
            self._at_rest = used
            if not streaming:
                self._without_streams = used
        self._at_rest = min(self._at_rest, used)
        self._without_streams = min(self._without_streams, used)
        return self._pressure(used)

    def _pressure(self, used: int) -> Pressure:
        is_nearly_full = self.working.is_nearly_full(used)
        if (excess := self._past_half(used)) > 0:
            # Counted messages and a load explain growth that is no reason to cut streams off.
            is_explained = self._is_loading or excess <= self.working.messages()
            if is_nearly_full or not is_explained:
                return Pressure.CRITICAL
        if self._reserved:
            # gRPC will need twice the size of the uploads again, beside what has been reserved.
            counted = self._at_rest + self.working.messages() + _FILLED_SHARE * self._reserved
            if self.working.is_nearly_full(used + 2 * max(int(used - counted), 0)):
                return Pressure.SEVERE
        used -= self._reserved
        growth = used - self._at_rest
        # For a moment, gRPC holds a message that has arrived three times over.
        most = min(1.5 * self._room, self._free(self._at_rest) / 3)
        if growth <= most / 1.5:
            return Pressure.NONE
        return Pressure.HIGH if growth <= most else Pressure.SEVERE

    def _past_half(self, used: int) -> float:
        """By how much unreserved growth exceeds half of what was free without streams."""
        return used - self._reserved - self._without_streams - self._free(self._without_streams) / 2

    def _free(self, used: int) -> int:
        return max(self._limit - used, _LEAST_FREE)

    def _used(self) -> int:
        """Freed blocks do not count, but are kept if possible: faulting them back in is slow."""
        resident = self._resident()
        if self._reserved and self.working.is_tight(resident):
            # Reserved memory may be mapped at any moment, on top of the heap's freed blocks.
            release_free_memory()
            return self._resident()
        if not self._pressure(resident):
            return resident
        if self._past_half(resident) <= 0 and (allocated := allocated_bytes()) is not None:
            return min(resident, allocated + self._outside_heap)
        release_free_memory()
        return self._resident()

    def _resident(self) -> int:
        """The anonymous memory in RAM. The last reading stands while the file cannot be read."""
        self._last_resident = resident_bytes() or self._last_resident
        return self._last_resident
