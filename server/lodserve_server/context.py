"""What every layer may know about one call."""

import secrets
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TypeAlias

# Fetches a call's metadata, which takes too long to do for every call.
Metadata: TypeAlias = Callable[[], Iterable[tuple[str, str | bytes]] | None]

_LONGEST_ID = 64


class CallContext:
    """Goes with a call, or with one frame of a stream, from its transport onto the worker.

    `caller` names the connection. `stream` numbers the stream that carries the call, and is 0 for
    a unary call. `deadline` is a time of `perf_counter`.
    """

    __slots__ = (
        "_id",
        "_metadata",
        "caller",
        "compute_seconds",
        "deadline",
        "queue_seconds",
        "step_seconds",
        "stream",
    )

    def __init__(
        self,
        caller: str = "",
        timeout: float | None = None,
        metadata: Metadata = tuple,
        stream: int = 0,
    ) -> None:
        self.caller = caller
        self.stream = stream
        self.deadline = None if timeout is None else perf_counter() + timeout
        self.queue_seconds = self.compute_seconds = 0.0
        self.step_seconds: dict[str, float] = {}
        self._metadata = metadata
        self._id = ""

    @property
    def id(self) -> str:
        """The caller's own `x-request-id`, cut and escaped, or else a random one."""
        if not self._id:
            given = dict(tuple(self._metadata() or ())).get("x-request-id")
            escaped = ascii(given[:_LONGEST_ID])[1:-1][:_LONGEST_ID] if given else ""
            self._id = escaped or secrets.token_hex(8)
        return self._id

    def time_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - perf_counter()

    def for_frame(self, stream: int, timeout: float | None) -> "CallContext":
        """The context of one frame of the stream that this context belongs to."""
        return CallContext(self.caller, timeout, self._metadata, stream)
