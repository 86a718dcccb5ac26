"""How a call finds its method, or is refused for its token."""

import logging
from collections.abc import Mapping
from typing import Any

import grpc

from lodserve_proto.errors import UnauthenticatedError
from lodserve_server.access.tokens import Tokens
from lodserve_server.logs import fields
from lodserve_server.transports.grpc.call_io import Context
from lodserve_server.transports.grpc.counts import MethodCounts
from lodserve_server.transports.grpc.health import HealthService
from lodserve_server.transports.grpc.methods import Handler, Method

log = logging.getLogger(__name__)


class _Router(grpc.GenericRpcHandler):
    """gRPC asks the router as soon as headers arrive, so it counts even calls that never run."""

    def __init__(self, methods: Mapping[str, Method], tokens: Tokens | None) -> None:
        self._routes = methods
        self._tokens = tokens

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "Handler | None":
        call = handler_call_details
        route = self._routes.get(call.method)
        if route is None:
            return None
        handler, counts = route
        counts.started += 1
        if self._tokens and (why := self._tokens.objection(call.invocation_metadata)):
            counts.count_end(UnauthenticatedError.code)
            return _refusal(call.method, why)
        return handler


def _refusal(path: str, why: str) -> Handler:
    """Returns a stream's handler for any method, so that gRPC reads no message for it."""

    async def refuse(requests: object, context: Context) -> None:
        log.warning("call refused", extra=fields(method=path, peer=context.peer(), error=why))
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

    return grpc.stream_stream_rpc_method_handler(refuse)


def add_service(
    server: grpc.aio.Server,
    name: str,
    methods: Mapping[str, Method],
    counts: MethodCounts,
    tokens: Tokens | None,
) -> None:
    counts |= {(name, key): method.counts for key, method in methods.items()}
    paths = {f"/{name}/{key}": method for key, method in methods.items()}
    is_open = name == HealthService.name
    server.add_generic_rpc_handlers([_Router(paths, None if is_open else tokens)])
    if is_open:
        # A registered method has its own queue in gRPC, so probes do not wait behind a flood.
        # That includes the Watch that a new client opens before its first call.
        handlers = {key: _counted(method) for key, method in methods.items()}
        server.add_registered_method_handlers(name, handlers)


def _counted(method: Method) -> Handler:
    """A registered method bypasses the router, so its handler counts its start."""
    handler = method.handler
    answer: Any = handler.stream_stream or handler.stream_unary

    async def handle(requests: object, context: Context) -> Any:
        method.counts.started += 1
        return await answer(requests, context)

    if handler.response_streaming:
        return grpc.stream_stream_rpc_method_handler(handle)
    return grpc.stream_unary_rpc_method_handler(handle)
