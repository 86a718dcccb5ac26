"""When to refuse calls unread: reading one only to refuse it takes time from useful work."""

from collections.abc import Callable
from time import monotonic

from lodserve_proto.errors import OverloadedError
from lodserve_server.overload.admission import Admission, WouldBeLateError

# Requests that are read only to be refused may come this fast, which costs about 1% of a core.
_WASTED_BYTES_PER_SECOND = 5e6
_WASTED_CALLS_PER_SECOND = 10
# For each worker. Shedding leaves this queue, or workers would idle while the next request arrives.
_SHORT_QUEUE = 4
# The overload is over once no call has met a longer queue for this time.
_CALM_SECONDS = 0.25


class Shedding:
    """Of an unread call, only the deadline is known: not its size, nor its target."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._crowded_at: float | None = None
        self._all_until = 0.0
        self._hurried_until = 0.0
        self._hurried_timeout = 0.0

    def refuses(self, time_remaining: Callable[[], float | None]) -> bool:
        if self._crowded_at is None:
            return False
        now = monotonic()
        if self._admission.calls_per_worker() <= _SHORT_QUEUE:
            if now - self._crowded_at > _CALM_SECONDS:
                self._crowded_at, self._all_until, self._hurried_until = None, 0, 0
            return False
        self._crowded_at = now
        if now < self._all_until:
            return True
        timeout = time_remaining() if now < self._hurried_until else None
        return timeout is not None and timeout <= self._hurried_timeout

    def note_refused(self, error: OverloadedError, size: int) -> None:
        seconds = max(size / _WASTED_BYTES_PER_SECOND, 1 / _WASTED_CALLS_PER_SECOND)
        if not isinstance(error, WouldBeLateError):
            self.start(seconds)
            return
        self._crowded_at = monotonic()
        self._hurried_until = max(self._hurried_until, self._crowded_at + seconds)
        self._hurried_timeout = 2 * error.timeout  # The request took some of its time to arrive.

    def start(self, seconds: float) -> None:
        self._crowded_at = monotonic()
        self._all_until = max(self._all_until, self._crowded_at + seconds)
