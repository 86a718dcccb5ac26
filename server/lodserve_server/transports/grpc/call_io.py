"""One call's two directions, each of which a client can stall."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import grpc

from lodserve_proto.errors import REASON_KEY, LodserveError, OverloadedError
from lodserve_server.transports.grpc.counts import RpcCounts
from lodserve_server.transports.grpc.internals import uninterrupted

if TYPE_CHECKING:
    from lodserve_server.transports.grpc.traffic import Traffic

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Status: TypeAlias = tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]

_RETRY_PUSHBACK_MS = "100"
_LARGE_MESSAGE = 1 << 22


class Wire:
    """One read and one write may be under way at a time."""

    __slots__ = ("_waiting", "context", "counts", "is_query", "owes_replies", "traffic")

    def __init__(
        self, context: Context, counts: RpcCounts, traffic: "Traffic", is_query: bool = False
    ) -> None:
        self.context = context
        self.counts = counts
        self.traffic = traffic
        self.is_query = is_query
        self.owes_replies = False
        self._waiting = traffic.listening if counts.kind == "bidi_stream" else traffic.uploading

    async def read(self) -> bytes | None:
        """None once the caller has sent everything. It can be cancelled only as it ends."""
        self._waiting[self] = monotonic()
        try:
            # gRPC never frees the message of a read that was cancelled.
            message = await uninterrupted(self.context.read())
        finally:
            self._waiting.pop(self, None)
        if not isinstance(message, bytes):
            return None
        self.counts.received += 1
        if len(message) > _LARGE_MESSAGE:
            self.traffic.note_large_message()
        return message

    def abandon_read(self) -> None:
        """For a read that outlives its handler, after which the context must not be touched."""
        self._waiting.pop(self, None)

    async def write(self, message: bytes) -> None:
        self.traffic.sending[self] = monotonic()
        try:
            await self.context.write(message)
        except grpc.aio.InternalError:
            # The caller has gone. Under its own name, gRPC would log it with a traceback.
            raise asyncio.CancelledError from None
        finally:
            del self.traffic.sending[self]
        self.counts.sent += 1
        if self in self._waiting:
            self._waiting[self] = monotonic()

    async def abort(self, status: Status) -> NoReturn:
        try:
            await uninterrupted(self.context.abort(*status))
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None

    async def interrupt_read(self, status: Status) -> None:
        """Ends the call from outside, and with it the read."""
        if self in self._waiting:
            with suppress(grpc.aio.BaseError):
                await uninterrupted(self.context.abort(*status))


def status_of(error: LodserveError) -> Status:
    trailers = [(REASON_KEY, error.reason)] if error.reason else []
    if isinstance(error, OverloadedError):
        trailers.append(("grpc-retry-pushback-ms", _RETRY_PUSHBACK_MS))
    return grpc.StatusCode[error.code], str(error), tuple(trailers)
