"""The kinds of method, how their calls are counted, and how an error leaves them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.errors import CancelledError, LodserveError, OverloadedError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.calls.request_path import abandonment
from lodserve_server.transports.grpc.call_io import Context, Wire, status_of
from lodserve_server.transports.grpc.counts import RpcCounts
from lodserve_server.transports.grpc.traffic import Traffic

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_Request = TypeVar("_Request", bound=Message)
_Answer: TypeAlias = Callable[[bytes, Context], Awaitable[bytes]]
_Converse: TypeAlias = Callable[[Wire], Awaitable[None]]

_LARGEST_QUERY = 1 << 20
# gRPC tells the caller which it was, but not us.
_NO_MESSAGE = "no request came: the caller sent none, went away, or passed --max-message-size"


class Method(NamedTuple):
    handler: Callable[[Traffic], Handler]
    counts: RpcCounts


def unary(answer: _Answer) -> Method:
    """An inference method from bytes to bytes."""
    counts = RpcCounts("unary")
    return Method(partial(_unary_handler, answer, counts, True), counts)


def query(request_type: type[_Request], method: Callable[[_Request], Message]) -> Method:
    """A method from message to message that answers at once, even on a busy or stopping server."""

    async def answer(request: bytes, context: Context) -> bytes:
        return method(_parse(request_type, request)).SerializeToString()

    counts = RpcCounts("unary")
    return Method(partial(_unary_handler, answer, counts, False), counts)


def byte_stream(converse: _Converse) -> Method:
    """An inference stream."""

    async def counted(wire: Wire) -> None:
        traffic = wire.traffic
        if refusal := traffic.refusal(wire.context, of_stream=True):
            await wire.abort(refusal)
        traffic.streams += 1
        traffic.calls += 1
        try:
            await converse(wire)
        finally:
            traffic.streams -= 1
            traffic.calls -= 1

    return _stream("bidi_stream", counted)


def server_stream(
    request_type: type[_Request], method: Callable[[_Request, Context], AsyncIterable[Message]]
) -> Method:
    async def converse(wire: Wire) -> None:
        wire.traffic.admit_watcher()
        if (message := await wire.read()) is None:
            raise CancelledError(_NO_MESSAGE)
        replies = method(_parse(request_type, message), wire.context)
        del message
        await _send_all(replies, wire)
        # Only a stop ends the replies. Ended any sooner, watchers would ask again in a loop.
        await wire.traffic.drained()

    return _stream("server_stream", converse)


def bidi_stream(
    request_type: type[_Request],
    method: Callable[[AsyncIterable[_Request], Any], AsyncIterable[Message]],
) -> Method:
    async def requests(wire: Wire) -> AsyncIterator[_Request]:
        while (message := await wire.read()) is not None:
            yield _parse(request_type, message)

    async def converse(wire: Wire) -> None:
        wire.traffic.admit_watcher()
        await _send_all(method(requests(wire), wire.context), wire)

    return _stream("bidi_stream", converse)


def _unary_handler(answer: _Answer, counts: RpcCounts, infers: bool, traffic: Traffic) -> Handler:
    admission, sending = traffic.path.admission, traffic.sending

    def sent(wire: Wire, size: int, task: object) -> None:
        admission.hold(-size)
        traffic.calls -= infers
        del sending[wire]

    async def handle(requests: object, context: Context) -> bytes:
        wire, request = Wire(context, counts, traffic, not infers), None
        if not infers:
            traffic.admit_query()
        elif refusal := traffic.refusal(context):
            counts.count_end(code := refusal[0].name)
            traffic.path.count_unread(code)
            await wire.abort(refusal)
        traffic.calls += infers
        try:
            if (request := await wire.read()) is None:
                raise CancelledError(_NO_MESSAGE)
            reply = await answer(request, context)
        except BaseException as error:
            traffic.calls -= infers
            counts.count_end(code := _code_of(error, context))
            if infers and request is None:
                if isinstance(error, LodserveError):
                    traffic.path.record_unread(error, context.invocation_metadata)
                else:
                    traffic.path.count_unread(code)
            if isinstance(error, OverloadedError) and request is not None:
                traffic.shedding.note_refused(error, len(request))
            if not isinstance(error, LodserveError):
                raise
            status = status_of(error)
        else:
            counts.sent += 1
            counts.handled["OK"] += 1
            # gRPC sends the reply after the return, in this same task.
            admission.hold(len(reply))
            sending[wire] = monotonic()
            task: Any = asyncio.current_task()
            task.add_done_callback(partial(sent, wire, len(reply)))
            return reply
        # gRPC keeps the exception that abort raises, and through it this frame, in a cycle.
        del request
        await wire.abort(status)

    # On the wire it is a unary method. Declared as one, it would run only once all had arrived.
    return grpc.stream_unary_rpc_method_handler(handle)


def _stream(kind: str, converse: _Converse) -> Method:
    counts = RpcCounts(kind)

    async def handle(traffic: Traffic, requests: object, context: Context) -> None:
        wire = Wire(context, counts, traffic)
        try:
            await converse(wire)
        except BaseException as error:
            counts.count_end(_code_of(error, context))
            if not isinstance(error, LodserveError):
                raise
            status = status_of(error)
        else:
            counts.count_end("OK")
            return
        await wire.abort(status)

    return Method(
        lambda traffic: grpc.stream_stream_rpc_method_handler(partial(handle, traffic)), counts
    )


def _parse(request_type: type[_Request], message: bytes) -> _Request:
    """Parsed, a message of many tiny fields takes many times its size."""
    if len(message) > _LARGEST_QUERY:
        raise TooLargeError(f"a {request_type.__name__} may take {byte_size(_LARGEST_QUERY)}")
    return codec.parse(request_type, message)


async def _send_all(replies: AsyncIterable[Message], wire: Wire) -> None:
    async for reply in replies:
        await wire.write(reply.SerializeToString())


def _code_of(error: BaseException, context: Context) -> str:
    if isinstance(error, asyncio.CancelledError):
        return abandonment(context.time_remaining()).code
    if isinstance(error, grpc.aio.AbortError):
        return context.code().name
    return error.code if isinstance(error, LodserveError) else "UNKNOWN"
