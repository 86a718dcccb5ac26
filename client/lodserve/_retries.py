"""Whether a failed call is sent again, and when."""

import random
import time
from typing import Any

import grpc

from lodserve._channel import RETRIED_CODES
from lodserve_proto.errors import REASON_KEY, OverloadedError, UnavailableError

_PUSHBACK_KEY = "grpc-retry-pushback-ms"
_USUAL_PUSHBACK_MS = "100"
_LONGEST_PUSHBACK_MS = 10_000
_MOST_DOUBLINGS = 4

# Its own, so that a caller's seed neither aligns the clients of a fleet nor is disturbed.
_jitter = random.SystemRandom()


class Retries:
    """Those left to one call, which began at `started`."""

    def __init__(self, when_busy: int, timeout: float | None, started: float) -> None:
        self._when_busy = when_busy
        self._deadline = None if timeout is None else started + timeout
        self._refusals = 0
        self._has_started_over = False

    def time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause_after(self, error: grpc.RpcError) -> float:
        """The seconds until the next try; raises `error` if it deserves none."""
        if code_of(error) in RETRIED_CODES and not self._has_started_over:
            # gRPC's retries end at a reply's first byte, and a server may die before the last.
            self._has_started_over = True
            return 0
        is_busy = trailer(error, REASON_KEY) == OverloadedError.reason or was_turned_away(error)
        if not is_busy or self._refusals >= self._when_busy:
            raise error
        # By gRPC's rules, a pushback that is negative or not a number means "do not retry".
        pushback = trailer(error, _PUSHBACK_KEY) or _USUAL_PUSHBACK_MS
        if not pushback.isdecimal() or float(pushback) > _LONGEST_PUSHBACK_MS:
            raise error
        growth = 1 << min(self._refusals, _MOST_DOUBLINGS)
        pause = float(pushback) / 1000 * growth * _jitter.uniform(1, 1.5)
        self._refusals += 1
        if (left := self.time_left()) is not None and pause >= left:
            raise error
        return pause


def trailer(error: grpc.RpcError, name: str) -> str:
    trailers: Any = error.trailing_metadata() or ()
    return next((value for key, value in trailers if key == name), "")


def was_turned_away(error: grpc.RpcError) -> bool:
    """A server's gRPC says no more than this when its backlog is full, or dropped at a stop."""
    return error.code().name == error.details() == "CANCELLED"


def has_lost_its_status(error: grpc.RpcError) -> bool:
    """grpc.aio puts this in place of the real status when a stream ends during a write."""
    return error.code().name == "INTERNAL" and error.details() == "Internal error from Core"


def code_of(error: grpc.RpcError) -> str:
    code, details = error.code().name, error.details() or ""
    if has_lost_its_status(error):
        return UnavailableError.code
    # A proxy whose server dies ends the reply with no status, and gRPC makes one up.
    if code in ("UNKNOWN", "INTERNAL") and details.startswith(("Stream removed", "Received RST")):
        return UnavailableError.code
    return code
