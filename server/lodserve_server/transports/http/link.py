"""An HTTP request as a link of the gate."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping

from aiohttp.web import BaseRequest

from lodserve_proto.errors import DeadlineExceededError, InvalidArgumentError, LodserveError
from lodserve_server.calls.exchange import Claim
from lodserve_server.context import CallContext
from lodserve_server.transports.http.bodies import read_body
from lodserve_server.transports.http.connection import Connection
from lodserve_server.transports.http.form_tokens import FormToken


class HttpLink:
    """Implements `Link`. Routes read `request`'s headers and query, `params` and `call`.

    `params` has the parts of the path that the route's template names. An inference route counts
    the memory of its parsing and writing with `claim`.
    """

    claim: Claim

    __slots__ = (
        "_after_reply",
        "_head",
        "_task",
        "_timer",
        "body_limit",
        "call",
        "claim",
        "interruption",
        "params",
        "peer",
        "request",
    )

    def __init__(
        self,
        request: BaseRequest,
        connection: Connection,
        params: Mapping[str, str],
        max_message_size: int,
        form: FormToken,
    ) -> None:
        self.request = request
        self.params = params
        token, self._head = form
        self.peer = connection.peer
        self.body_limit = max_message_size, "--max-message-size"
        self.interruption: LodserveError | None = None
        self._after_reply: Callable[[object], None] | None = None
        self._task = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None
        headers = request.headers
        timeout = _seconds(headers["Lodserve-Timeout"]) if "Lodserve-Timeout" in headers else None
        # curl opens a connection for each call and a browser opens six, so a caller is a program
        # on a machine, however many connections it has.
        caller = f"{connection.address} {headers.get('User-Agent', '')}"
        self.call = CallContext(
            caller, timeout, lambda: metadata(headers, token), 0, connection.certificate
        )
        if timeout is not None:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._expire)

    def read(self) -> Awaitable[bytes]:
        head, self._head = self._head, b""
        return read_body(self.request, *self.body_limit, head)

    async def write(self, message: bytes) -> None:
        raise NotImplementedError("HTTP carries no streams")

    async def interrupt(self, error: LodserveError) -> None:
        self.cancel(error)

    def cancel(self, error: LodserveError) -> None:
        """Cancels the route, unless it has answered. The client then gets `error`."""
        if self._task and not self.interruption:
            self.interruption = error
            self._task.cancel()

    def after_reply(self, callback: Callable[[object], None]) -> None:
        self._after_reply = callback

    def note_answered(self) -> None:
        self._task = None
        if self._timer:
            self._timer.cancel()

    def note_sent(self) -> None:
        """The reply has left, or never will."""
        callback, self._after_reply = self._after_reply, None
        if callback:
            callback(None)

    def _expire(self) -> None:
        self.cancel(DeadlineExceededError("the deadline passed (Lodserve-Timeout)"))


def metadata(headers: Mapping[str, str], form_token: str = "") -> list[tuple[str, str]]:
    """The headers in gRPC's form, with names in lower case."""
    pairs = [(name.lower(), value) for name, value in headers.items()]
    return [*pairs, ("authorization", f"Bearer {form_token}")] if form_token else pairs


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidArgumentError(
        f"Lodserve-Timeout must be a positive number of seconds, not {text[:40]!r}"
    )
