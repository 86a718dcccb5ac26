"""One HTTP connection. Only this module relies on aiohttp's internals.

aiohttp bounds each header but not their sum, answers malformed requests in plain text, logs them
with a traceback, and does not tell a handler that its body is malformed.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from time import monotonic
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError, TooLargeError
from lodserve_server.logs import fields
from lodserve_server.transports.http.responses import error_response

log = logging.getLogger(__name__)

_LONGEST_LINE = 16 * 1024
_LONGEST_HEAD = 64 * 1024
_MOST_HEADERS = 100
_READ_AHEAD = 64 * 1024


class Connection(web.RequestHandler):
    """`since` is when the connection began to wait, and `on_refusal` gets a refusal's status."""

    def __init__(
        self,
        server: web.Server,
        address: tuple[str, int],
        linger_seconds: float,
        on_refusal: Callable[[int], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # None is documented.
            keepalive_timeout=10**9,  # The listener closes idle connections.
            lingering_time=linger_seconds,
            auto_decompress=False,
            max_line_size=_LONGEST_LINE,
            max_field_size=_LONGEST_LINE,
            max_headers=_MOST_HEADERS,
            read_bufsize=_READ_AHEAD,
        )
        host, port = address[0].removeprefix("::ffff:"), address[1]
        self.address = host
        self.peer = f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"
        self.since = monotonic()
        self.is_answering = False
        self.is_kept_alive = False  # It has been answered, and has sent nothing since.
        self._on_refusal = on_refusal
        self._on_close = on_close
        self._socket: asyncio.Transport | None = None  # aiohttp forgets it before it has closed.
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_size = 0
        self._is_refused = False

    @property
    def is_within_head(self) -> bool:
        return bool(self._head_size) and not self._is_refused

    def certificate(self) -> bytes:
        """The client's, in the form that gRPC gives, so that a session can use both."""
        tls = self._socket and self._socket.get_extra_info("ssl_object")
        der = tls and tls.getpeercert(binary_form=True)
        return ssl.DER_cert_to_PEM_cert(der).encode() if der else b""

    @contextmanager
    def as_waiting(self) -> Iterator[None]:
        """Meanwhile the listener may close it, like one whose headers are slow to arrive."""
        self.since, self.is_answering, self.is_kept_alive = monotonic(), False, False
        try:
            yield
        finally:
            self.is_answering = True

    def note_answered(self) -> None:
        self.since, self.is_answering = monotonic(), False
        self.is_kept_alive = not self._head_size and self._body.is_eof()

    def refuse(self, error: LodserveError) -> None:
        """Answers bytes that are no request. Closing now could reset the client, so it closes."""
        response = error_response(error, {})
        self._note_refusal(error, response.status)
        self._is_refused, self.is_kept_alive, self.since = True, False, monotonic()
        if transport := self.transport:
            head = (
                f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
                f"Content-Type: {response.content_type}\r\n"
                f"Content-Length: {len(response.body)}\r\nConnection: close\r\n\r\n"
            )
            transport.write(head.encode() + response.body)
            if transport.can_write_eof():
                transport.write_eof()

    def abort(self) -> None:
        if self._socket:
            self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._socket = None
        self._on_close(self)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        parsed, is_head = self._request_count, self._body.is_eof()
        super().data_received(data)
        if self._request_count > parsed:
            self._head_size = 0
            message, body = self._messages[-1]
            if isinstance(message, RawRequestMessage):
                self._body = body
            else:
                self._fail(_parse_error(message.exc))
        elif is_head and data:
            if self.is_kept_alive:
                self.since, self.is_kept_alive = monotonic(), False
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD:
                self._fail(_head_too_large())

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answers a malformed request that was sent before an earlier one had its answer."""
        error: LodserveError = InternalError("the request failed on the server")
        if isinstance(exc, HttpProcessingError):
            error = _parse_error(exc)
        else:
            self.log_exception(exc_info=exc)
        body, content_type, _, status = error_response(error, {})
        self._note_refusal(error, status)
        response = web.Response(body=body, status=status, content_type=content_type)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kw: Any) -> None:
        # aiohttp meets a body's error again when it reads on after the response.
        if not isinstance(cause := kw.get("exc_info"), LodserveError | web.RequestPayloadError):
            log.error("connection failed", exc_info=cause, extra=fields(peer=self.peer))

    def _fail(self, error: LodserveError) -> None:
        if not self._body.is_eof():
            self._body.set_exception(error)
        elif not self.is_answering and all(
            not isinstance(message, RawRequestMessage) for message, _ in self._messages
        ):
            self._stop_handler()
            self.refuse(error)
        elif self._head_size:
            self.close()  # The request that is under way still gets its answer.

    def _stop_handler(self) -> None:
        """Cancelled between requests, aiohttp's task leaves the transport open."""
        if self._task_handler:
            self._task_handler.cancel()

    def _note_refusal(self, error: LodserveError, status: int) -> None:
        self._on_refusal(status)
        facts = fields(peer=self.peer, code=error.code, error=str(error))
        log.warning("request refused", extra=facts)


def _parse_error(cause: BaseException) -> LodserveError:
    if isinstance(cause, LineTooLong) or "Too many headers" in str(cause):
        return _head_too_large()
    # Further lines quote the request, which may hold a token.
    reason = getattr(cause, "message", "").partition("\n")[0].partition(":")[0]
    return InvalidArgumentError(f"the request is not valid HTTP/1.1: {reason[:100]}")


def _head_too_large() -> TooLargeError:
    return TooLargeError(
        f"a request may have {_MOST_HEADERS} headers, {_LONGEST_LINE // 1024} KiB in its URL or "
        f"in one header, and {_LONGEST_HEAD // 1024} KiB in all of them"
    )
