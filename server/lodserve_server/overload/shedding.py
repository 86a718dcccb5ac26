"""When to refuse calls unread: reading one only to refuse it takes time from useful work."""

from time import monotonic

# Requests that are read only to be refused may come this fast, which costs about 1% of a core.
_WASTED_BYTES_PER_SECOND = 5e6
_WASTED_CALLS_PER_SECOND = 10
# Shedding admits this many calls for each worker, or workers would idle while a request arrives.
_SHORT_QUEUE = 4
# The overload is over once no call has met a longer queue for this time.
_CALM_SECONDS = 0.25


class Shedding:
    """Of an unread call, only its deadline and its caller are known: not its size or its target."""

    def __init__(self) -> None:
        self.is_on = False
        self._crowded_at = 0.0
        self._all_until = 0.0
        self._hurried_until = 0.0
        self._hurried_timeout = 0.0
        self._spares_from = 0.0

    def refuses(self, calls_per_worker: float, timeout: float | None) -> bool:
        now = monotonic()
        if calls_per_worker <= _SHORT_QUEUE:
            if now - self._crowded_at > _CALM_SECONDS:
                self.is_on, self._all_until, self._hurried_until = False, 0, 0
            return False
        self._crowded_at = now
        if now < self._all_until:
            return True
        is_hurried = timeout is not None and timeout <= self._hurried_timeout
        return is_hurried and now < self._hurried_until

    def start(self, seconds: float) -> None:
        self.is_on, self._crowded_at = True, monotonic()
        self._all_until = max(self._all_until, self._crowded_at + seconds)

    def note_refused(self, size: int, timeout: float | None = None) -> None:
        """A request was read in vain. If its `timeout` was the cause, only like calls are shed."""
        seconds = max(size / _WASTED_BYTES_PER_SECOND, 1 / _WASTED_CALLS_PER_SECOND)
        if timeout is None:
            self.start(seconds)
            return
        self.is_on, self._crowded_at = True, monotonic()
        self._hurried_until = max(self._hurried_until, self._crowded_at + seconds)
        self._hurried_timeout = 2 * timeout  # The request took some of its time to arrive.

    def may_spare(self) -> bool:
        """Whether a call that would be shed may be read after all, for the sake of its caller."""
        return monotonic() >= self._spares_from

    def note_spared(self, size: int) -> None:
        """Spared requests get a budget of bytes, or a few large ones would undo the shedding."""
        self._spares_from = monotonic() + size / _WASTED_BYTES_PER_SECOND
