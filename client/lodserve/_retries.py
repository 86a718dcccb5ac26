"""Whether a failed call is sent again, and when."""

import random
import time
from typing import Any

import grpc

from lodserve._channel import RETRIED_CODES
from lodserve._grpc_internals import code_of, was_turned_away
from lodserve_proto.constants import RETRY_PUSHBACK_KEY
from lodserve_proto.errors import REASON_KEY, OverloadedError

_USUAL_PUSHBACK_MS = "100"
_LONGEST_PUSHBACK_MS = 10_000
_MOST_DOUBLINGS = 4

# The global generator would make equally seeded clients retry together, and using it would change
# the caller's own random numbers.
_jitter = random.SystemRandom()


class Retries:
    """The retries that are left to one call, which began at the monotonic time `started`."""

    def __init__(self, busy_retries: int, timeout: float | None, started: float) -> None:
        self._busy_retries = busy_retries
        self._deadline = None if timeout is None else started + timeout
        self._refusals = 0
        self._has_started_over = False

    def time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause_after(self, error: grpc.RpcError) -> float:
        """Returns the seconds until the next try, or raises `error` if there is to be none."""
        if code_of(error) in RETRIED_CODES and not self._has_started_over:
            # gRPC does not retry once a reply has begun, but a server may die in the middle of one.
            self._has_started_over = True
            return 0
        is_busy = trailer(error, REASON_KEY) == OverloadedError.reason or was_turned_away(error)
        if not is_busy or self._refusals >= self._busy_retries:
            raise error
        # By gRPC's rules, a pushback that is negative or not a number means "do not retry".
        pushback = trailer(error, RETRY_PUSHBACK_KEY) or _USUAL_PUSHBACK_MS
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
