"""What every layer may know about one call."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from lodserve_proto.constants import LONGEST_REQUEST_ID, REQUEST_ID_KEY
from lodserve_proto.credentials import TOKEN_KEY
from lodserve_proto.sessions import CALL_ID_KEY, SESSION_KEY

# Fetches a call's metadata, which takes too long to do for every call.
Metadata: TypeAlias = Callable[[], Iterable[tuple[str, str | bytes]] | None]


class Session(NamedTuple):
    """The session that a call names, and whether the call is its first or its last."""

    name: str
    starts: bool = False
    ends: bool = False


@dataclass(slots=True)
class StepTime:
    """When a step ran, by `perf_counter`. One that has failed or still runs has no end."""

    name: str
    started: float
    ended: float | None = None


class CallContext:
    """Goes with a call, or with one frame of a stream, from its transport onto the worker.

    `caller` names the connection. `stream` numbers the stream that carries the call, and is 0 for
    a unary call. `arrived` and `deadline` are times of `perf_counter`. `skipped` counts the frames
    that were dropped just before this one and never reached the request path. `certificate` fetches
    the client's, or nothing.
    """

    __slots__ = (
        "_certificate",
        "_id",
        "_metadata",
        "arrived",
        "caller",
        "compute_seconds",
        "deadline",
        "queue_seconds",
        "skipped",
        "step_seconds",
        "step_times",
        "stream",
    )

    def __init__(
        self,
        caller: str = "",
        timeout: float | None = None,
        metadata: Metadata = tuple,
        stream: int = 0,
        certificate: Callable[[], bytes] = bytes,
    ) -> None:
        self.caller = caller
        self.stream = stream
        self.arrived = perf_counter()
        self.deadline = None if timeout is None else self.arrived + timeout
        self.queue_seconds = self.compute_seconds = 0.0
        self.step_seconds: dict[str, float] = {}
        self.step_times: Sequence[StepTime] = ()
        self.skipped = 0
        self._metadata = metadata
        self._certificate = certificate
        self._id = ""

    @property
    def id(self) -> str:
        """The caller's own `x-request-id`, cut and escaped, or else a random one."""
        if not self._id:
            self.rename(self._header(REQUEST_ID_KEY) or secrets.token_hex(8))
        return self._id

    @property
    def session(self) -> Session | None:
        """The session that the call's headers name."""
        name = self._header(SESSION_KEY)
        return Session(unquote(name)) if name else None

    @property
    def repeat_id(self) -> str:
        """What every try of one call has in common, if its caller says so. Frames have none."""
        given = "" if self.stream else self._header(CALL_ID_KEY)
        return given and _digest(given).hex()

    @property
    def credentials(self) -> bytes:
        """Equal for calls with the same token and the same client certificate."""
        token = self._header(TOKEN_KEY).partition(" ")[2].strip()
        return _digest(token) + hashlib.sha256(self._certificate()).digest()

    def rename(self, given: str) -> None:
        """Takes an id from the call's message, which outranks the header's. "" changes nothing."""
        if given:
            self._id = ascii(given[:LONGEST_REQUEST_ID])[1:-1][:LONGEST_REQUEST_ID]

    def trace_headers(self) -> dict[str, str]:
        """The headers of W3C Trace Context, with repeated ones joined as HTTP joins them."""
        found: dict[str, str] = {}
        for key, value in self._metadata() or ():
            if key in ("traceparent", "tracestate"):
                found[key] = f"{found[key]},{value!s}" if key in found else str(value)
        return found

    def time_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - perf_counter()

    def for_frame(self, stream: int, timeout: float | None) -> "CallContext":
        """The context of one frame of the stream that this context belongs to."""
        return CallContext(self.caller, timeout, self._metadata, stream, self._certificate)

    def _header(self, name: str) -> str:
        """The first of its name, which is also the one that the check of tokens reads."""
        return next((str(value) for key, value in self._metadata() or () if key == name), "")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
