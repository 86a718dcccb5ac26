"""How every service is registered, and how an error leaves it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.errors import REASON_KEY, LodserveError, OverloadedError

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_RETRY_PUSHBACK_MS = "100"

_Request = TypeVar("_Request", bound=Message)


def add_service(server: grpc.aio.Server, name: str, methods: Mapping[str, Handler]) -> None:
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, dict(methods))])


def unary(method: Callable[[bytes, Context], Awaitable[bytes]]) -> Handler:
    """A method from bytes to bytes, whose LodserveErrors become statuses."""

    async def handle(request: bytes, context: Context) -> bytes:
        try:
            return await method(request, context)
        except LodserveError as error:
            status = status_of(error)
        # gRPC keeps the exception that abort raises, and through it this frame, in a cycle.
        del request
        await context.abort(*status)

    return grpc.unary_unary_rpc_method_handler(handle)


def query(request_type: type[_Request], method: Callable[[_Request], Message]) -> Handler:
    """A method from message to message that answers at once."""

    async def answer(request: bytes, context: Context) -> bytes:
        return method(codec.parse(request_type, request)).SerializeToString()

    return unary(answer)


def status_of(error: LodserveError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    trailers = [(REASON_KEY, error.reason)] if error.reason else []
    if isinstance(error, OverloadedError):
        trailers.append(("grpc-retry-pushback-ms", _RETRY_PUSHBACK_MS))
    return grpc.StatusCode[error.code], str(error), tuple(trailers)
