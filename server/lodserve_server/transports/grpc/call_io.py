"""A gRPC call as a link of the gate, and an error as a gRPC status."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeAlias

import grpc

from lodserve_proto.constants import RETRY_PUSHBACK_KEY
from lodserve_proto.errors import REASON_KEY, LodserveError, OverloadedError
from lodserve_server.context import CallContext
from lodserve_server.transports.grpc.counts import RpcCounts
from lodserve_server.transports.grpc.internals import after_reply, uninterrupted

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Status: TypeAlias = tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]

_RETRY_PUSHBACK_MS = "100"


class CallIO:
    """Implements `Link`, and counts the call's messages."""

    __slots__ = ("_counts", "call", "context", "interruption", "peer")

    after_reply = staticmethod(after_reply)

    def __init__(self, context: Context, counts: RpcCounts) -> None:
        self.context = context
        self._counts = counts
        self.interruption: LodserveError | None = None
        self.peer = caller = context.peer()
        if caller.startswith("unix"):
            # All peers of a Unix socket have one name, so our client sends a user agent of its own.
            caller += str(dict(tuple(context.invocation_metadata() or ())).get("user-agent"))
        self.call = CallContext(
            caller,
            context.time_remaining(),
            context.invocation_metadata,
            0,
            partial(_certificate, context),
        )

    async def read(self) -> bytes | None:
        # gRPC never frees the message of a read that was cancelled.
        message = await uninterrupted(self.context.read())
        if not isinstance(message, bytes):
            return None
        self._counts.received += 1
        return message

    async def write(self, message: bytes) -> None:
        try:
            await self.context.write(message)
        except grpc.aio.InternalError:
            # The caller has gone. gRPC would log this error with a traceback, but no cancellation.
            raise asyncio.CancelledError from None
        self._counts.sent += 1

    async def interrupt(self, error: LodserveError) -> None:
        self.interruption = error
        with suppress(grpc.aio.BaseError):
            await uninterrupted(self.context.abort(*status_of(error)))

    async def abort(self, status: Status) -> NoReturn:
        """Ends the call from its own handler."""
        try:
            await uninterrupted(self.context.abort(*status))
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None


def _certificate(context: Context) -> bytes:
    return b"".join(context.auth_context().get("x509_pem_cert", ()))


def status_of(error: LodserveError) -> Status:
    trailers = [(REASON_KEY, error.reason)] if error.reason else []
    if isinstance(error, OverloadedError):
        trailers.append((RETRY_PUSHBACK_KEY, _RETRY_PUSHBACK_MS))
    return grpc.StatusCode[error.code], str(error), tuple(trailers)
