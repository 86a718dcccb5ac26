"""Refuses work early, rather than queue it without bound."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from lodserve_kernels.pool import Pool
from lodserve_proto.errors import OverloadedError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.memory import memory_limit
from lodserve_server.settings import MIB, Settings

# How much of a request a client may send before the server asks for it.
UNADMITTED_BYTES = MIB // 4

# The rest of a timeout is for the way back, and for the error of the estimate.
_USABLE_SHARE_OF_TIMEOUT = 0.5
_NEWEST_WEIGHT = 0.1
# Requests that are read only to be refused may come this fast, which costs about 1% of a core.
_WASTED_BYTES_PER_SECOND = 5e6
_WASTED_CALLS_PER_SECOND = 10
# For each worker. Shedding leaves this queue, or workers would idle while the next request arrives.
_SHORT_QUEUE = 4


class _WouldBeLateError(OverloadedError):
    pass


@dataclass(slots=True)
class Line:
    """One target's calls, and running means of how they fare."""

    calls: int = 0
    compute_seconds: float = 0.0
    # How much of the backlog a call sits through. More workers, batching and overtaking lower it.
    share_of_backlog: float = 1.0

    def learn(self, compute_seconds: float, seconds: float, backlog: float) -> None:
        self.compute_seconds += (compute_seconds - self.compute_seconds) * _NEWEST_WEIGHT
        if backlog:
            share = min(seconds / backlog, 1.0)
            self.share_of_backlog += (share - self.share_of_backlog) * _NEWEST_WEIGHT


class Admission:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._max_queue = settings.max_queue
        self.lines: defaultdict[str, Line] = defaultdict(Line)
        self.in_flight = 0
        # gRPC's copies of a message take up to twice its size again.
        self.max_bytes = settings.max_in_flight_size or memory_limit() // 4
        self.bytes = 0  # Requests, outputs, and replies that are not sent yet.
        self._shed_until = 0.0
        self._shed_timeouts = 0.0  # Calls with more time than this are spared.

    def sheds(self, time_remaining: Callable[[], float | None]) -> bool:
        """Whether to refuse a call unread, though its size and target are still unknown."""
        if self.in_flight <= _SHORT_QUEUE * self._pool.size or monotonic() >= self._shed_until:
            return False
        timeout = time_remaining()
        return (math.inf if timeout is None else timeout) <= self._shed_timeouts

    def note_refused(self, error: OverloadedError, size: int, timeout: float | None) -> None:
        """Reading a request only to refuse it takes time from useful work, so its like are shed."""
        seconds = max(size / _WASTED_BYTES_PER_SECOND, 1 / _WASTED_CALLS_PER_SECOND)
        if timeout is not None and isinstance(error, _WouldBeLateError):
            self.shed(seconds, 2 * timeout)  # The request took some of its time to arrive.
        else:
            self.shed(seconds)

    def shed(self, seconds: float, timeouts_up_to: float = math.inf) -> None:
        now = monotonic()
        earlier = self._shed_timeouts if now < self._shed_until else 0
        self._shed_timeouts = max(earlier, timeouts_up_to)
        self._shed_until = max(self._shed_until, now + seconds)

    def enter(self, line: Line, timeout: float | None) -> float:
        """Returns the seconds of work that the call joins. `leave` must follow."""
        workers, backlog = self._pool.size, 0.0
        if self.in_flight >= workers + self._max_queue:
            raise OverloadedError(
                f"the server is busy: its queue is full (--max-queue {self._max_queue})"
            )
        if self.in_flight >= workers:
            for other in self.lines.values():
                backlog += other.calls * other.compute_seconds
        # In a queue longer than the timeouts, every call would start just in time to be cancelled.
        # A target's first calls always pass, or a wrong estimate would never be corrected.
        if timeout is not None and line.calls >= workers:
            expected = backlog * line.share_of_backlog
            if expected > timeout * _USABLE_SHARE_OF_TIMEOUT:
                raise _WouldBeLateError(
                    f"the server is busy: behind {self.in_flight} others, this call would take "
                    f"about {expected:.2g} s of the {timeout:.2g} s that it has left"
                )
        self.in_flight += 1
        line.calls += 1
        return backlog

    def reserve(self, size: int) -> int:
        if self.bytes + size > self.max_bytes:
            limit = f"--max-in-flight-size is {byte_size(self.max_bytes)}"
            if size > self.max_bytes:
                raise TooLargeError(f"inputs and outputs take {byte_size(size)}, but {limit}")
            raise OverloadedError(
                f"the server is busy: other calls hold {byte_size(self.bytes)}, "
                f"this one needs {byte_size(size)}, and {limit}"
            )
        self.bytes += size
        return size

    def hold(self, size: int) -> None:
        """Counts bytes that are past refusing, such as a reply. A negative size frees them."""
        self.bytes += size

    def leave(self, line: Line, reserved: int) -> None:
        self.in_flight -= 1
        line.calls -= 1
        self.bytes -= reserved
