"""The kinds of method, how their calls are counted, and how an error leaves them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.errors import LodserveError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.calls.exchange import Exchange
from lodserve_server.calls.request_path import RequestPath, abandonment
from lodserve_server.calls.streams import Framing, Streams
from lodserve_server.overload.gate import Gate, StreamTicket
from lodserve_server.transports.grpc.call_io import CallIO, Context, status_of
from lodserve_server.transports.grpc.counts import RpcCounts
from lodserve_server.transports.grpc.internals import reading_handler

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_Request = TypeVar("_Request", bound=Message)

_LARGEST_QUERY = 1 << 20


class Method(NamedTuple):
    handler: Handler
    counts: RpcCounts


def inference(path: RequestPath, exchange_for: Callable[[bytes, str], Exchange]) -> Method:
    return _method("unary", partial(path.answer, exchange_for))


def inference_stream(streams: Streams, framing: Framing[Any]) -> Method:
    return _method("bidi_stream", partial(streams.serve, framing))


def query(
    gate: Gate,
    request_type: type[_Request],
    method: Callable[[_Request], Message],
    check_peer: Callable[[str], None] | None = None,
) -> Method:
    """A method from message to message that answers at once, even on a busy or stopping server."""

    async def answer(io: CallIO) -> bytes:
        with gate.enter_query(io) as ticket:
            request = await ticket.receive()
            if check_peer:
                check_peer(io.peer)
            return ticket.reply_with(method(_parse(request_type, request)).SerializeToString())

    return _method("unary", answer)


def watch(
    gate: Gate,
    request_type: type[_Request],
    method: Callable[[_Request, Context], AsyncIterable[Message]],
) -> Method:
    """A query with a stream of replies, which ends only when the server stops."""

    async def answer(io: CallIO) -> None:
        with gate.enter_query_stream(io) as ticket:
            request = _parse(request_type, await ticket.receive_request())
            await _send_all(method(request, io.context), ticket)
        # If the stream ended before the calls did, watchers would ask again in a loop.
        await gate.drained()

    return _method("server_stream", answer)


def query_stream(
    gate: Gate,
    request_type: type[_Request],
    method: Callable[[AsyncIterable[_Request], Any], AsyncIterable[Message]],
) -> Method:
    async def requests(ticket: StreamTicket) -> AsyncIterator[_Request]:
        while (message := await ticket.receive()) is not None:
            yield _parse(request_type, message)

    async def answer(io: CallIO) -> None:
        with gate.enter_query_stream(io) as ticket:
            await _send_all(method(requests(ticket), io.context), ticket)

    return _method("bidi_stream", answer)


def _method(kind: str, answer: Callable[[CallIO], Awaitable[Any]]) -> Method:
    counts, is_unary = RpcCounts(kind), kind == "unary"

    async def handle(requests: object, context: Context) -> Any:
        io = CallIO(context, counts)
        try:
            reply = await answer(io)
        except BaseException as error:
            counts.count_end(_code_of(error, io))
            if not isinstance(error, LodserveError):
                raise
            status = status_of(error)
        else:
            counts.sent += is_unary
            counts.handled["OK"] += 1
            return reply
        # gRPC keeps what abort raises in a cycle. Inside `except`, that would hold the request too.
        await io.abort(status)

    if is_unary:
        return Method(reading_handler(handle), counts)
    return Method(grpc.stream_stream_rpc_method_handler(handle), counts)


def _parse(request_type: type[_Request], message: bytes) -> _Request:
    # Once parsed, a message of many tiny fields takes many times its size.
    if len(message) > _LARGEST_QUERY:
        raise TooLargeError(f"a {request_type.__name__} may take {byte_size(_LARGEST_QUERY)}")
    return codec.parse(request_type, message)


async def _send_all(replies: AsyncIterable[Message], ticket: StreamTicket) -> None:
    async for reply in replies:
        await ticket.send(reply.SerializeToString())


def _code_of(error: BaseException, io: CallIO) -> str:
    if isinstance(error, asyncio.CancelledError):
        return abandonment(io.call).code
    if isinstance(error, grpc.aio.AbortError):
        return io.context.code().name
    return error.code if isinstance(error, LodserveError) else "UNKNOWN"
