"""Refuses work early, rather than queue it without bound."""

from collections import defaultdict
from dataclasses import dataclass

from lodserve_kernels.pool import Pool
from lodserve_proto.errors import OverloadedError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.machine.sensors import memory_limit
from lodserve_server.settings import Settings

# The rest of a timeout is for the way back, and for the error of the estimate.
_USABLE_SHARE_OF_TIMEOUT = 0.5
_NEWEST_WEIGHT = 0.1


class WouldBeLateError(OverloadedError):
    def __init__(self, ahead: int, expected: float, timeout: float) -> None:
        super().__init__(
            f"the server is busy: behind {ahead} others, this call would take "
            f"about {expected:.2g} s of the {timeout:.2g} s that it has left"
        )
        self.timeout = timeout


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

    def calls_per_worker(self) -> float:
        return self.in_flight / self._pool.size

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
                raise WouldBeLateError(self.in_flight, expected, timeout)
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
