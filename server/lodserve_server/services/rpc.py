"""How the calls of every service are counted, and how an error leaves it."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.errors import REASON_KEY, LodserveError, OverloadedError
from lodserve_server.metrics.rpcs import RpcCounts
from lodserve_server.request_path import abandonment

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_RETRY_PUSHBACK_MS = "100"

_Request = TypeVar("_Request", bound=Message)


class Method(NamedTuple):
    handler: _Handler
    counts: RpcCounts


def unary(method: Callable[[bytes, Context], Awaitable[bytes]]) -> Method:
    """A method from bytes to bytes, whose LodserveErrors become statuses."""
    counts = RpcCounts("unary")

    async def handle(request: bytes, context: Context) -> bytes:
        counts.received += 1
        try:
            reply = await method(request, context)
        except BaseException as error:
            counts.count_end(_code_of(error, context))
            if not isinstance(error, LodserveError):
                raise
            status = status_of(error)
        else:
            counts.sent += 1
            counts.handled["OK"] += 1
            return reply
        # gRPC keeps the exception that abort raises, and through it this frame, in a cycle.
        del request
        await context.abort(*status)

    return Method(grpc.unary_unary_rpc_method_handler(handle), counts)


def query(request_type: type[_Request], method: Callable[[_Request], Message]) -> Method:
    """A method from message to message that answers at once."""

    async def answer(request: bytes, context: Context) -> bytes:
        return method(codec.parse(request_type, request)).SerializeToString()

    return unary(answer)


def server_stream(
    request_type: type[_Request], method: Callable[[_Request, Context], AsyncIterable[Message]]
) -> Method:
    counts = RpcCounts("server_stream")

    async def replies(request: bytes, context: Context) -> AsyncIterator[Message]:
        counts.received += 1
        async for reply in method(codec.parse(request_type, request), context):
            yield reply

    async def handle(request: bytes, context: Context) -> None:
        await _send_all(replies(request, context), context, counts)

    return Method(grpc.unary_stream_rpc_method_handler(handle), counts)


def bidi_stream(
    request_type: type[_Request],
    method: Callable[[AsyncIterable[_Request], Any], AsyncIterable[Message]],
) -> Method:
    counts = RpcCounts("bidi_stream")

    async def parsed(requests: AsyncIterable[bytes]) -> AsyncIterator[_Request]:
        async for request in requests:
            counts.received += 1
            yield codec.parse(request_type, request)

    async def handle(requests: AsyncIterable[bytes], context: Context) -> None:
        await _send_all(method(parsed(requests), context), context, counts)

    return Method(grpc.stream_stream_rpc_method_handler(handle), counts)


class Wire(NamedTuple):
    """Both directions of a stream. One read and one write may be under way at a time."""

    context: Context
    counts: RpcCounts

    async def read(self) -> bytes | None:
        """None once the caller has sent everything."""
        message = await self.context.read()
        if not isinstance(message, bytes):
            return None
        self.counts.received += 1
        return message

    async def write(self, message: bytes) -> None:
        try:
            await self.context.write(message)
        except grpc.aio.InternalError:
            # The caller has gone. Under its own name, gRPC would log it with a traceback.
            raise asyncio.CancelledError from None
        self.counts.sent += 1


def byte_stream(method: Callable[[Wire], Awaitable[None]]) -> Method:
    counts = RpcCounts("bidi_stream")

    async def handle(requests: object, context: Context) -> None:
        await _finish(method(Wire(context, counts)), context, counts)

    return Method(grpc.stream_stream_rpc_method_handler(handle), counts)


async def _send_all(replies: AsyncIterable[Message], context: Context, counts: RpcCounts) -> None:
    async def send(wire: Wire) -> None:
        async for reply in replies:
            await wire.write(reply.SerializeToString())

    await _finish(send(Wire(context, counts)), context, counts)


async def _finish(stream: Awaitable[None], context: Context, counts: RpcCounts) -> None:
    try:
        await stream
    except BaseException as error:
        counts.count_end(_code_of(error, context))
        if not isinstance(error, LodserveError):
            raise
        await context.abort(*status_of(error))
    counts.count_end("OK")


def _code_of(error: BaseException, context: Context) -> str:
    if isinstance(error, asyncio.CancelledError):
        return abandonment(context.time_remaining()).code
    return error.code if isinstance(error, LodserveError) else "UNKNOWN"


def status_of(error: LodserveError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    trailers = [(REASON_KEY, error.reason)] if error.reason else []
    if isinstance(error, OverloadedError):
        trailers.append(("grpc-retry-pushback-ms", _RETRY_PUSHBACK_MS))
    return grpc.StatusCode[error.code], str(error), tuple(trailers)
