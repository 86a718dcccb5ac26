"""How a call finds its method."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import grpc

from lodserve_server.metrics.rpcs import RpcCollector
from lodserve_server.services.rpc import Method

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class _Router(grpc.GenericRpcHandler):
    """gRPC asks it as soon as headers arrive, so it also sees calls that reach no handler."""

    def __init__(self, methods: Mapping[str, Method]) -> None:
        self._methods = methods

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "_Handler | None":
        method = self._methods.get(handler_call_details.method)
        if method is None:
            return None
        method.counts.started += 1
        return method.handler


def add_service(
    server: grpc.aio.Server, name: str, methods: Mapping[str, Method], collector: RpcCollector
) -> None:
    collector.methods |= {(name, key): method.counts for key, method in methods.items()}
    paths = {f"/{name}/{key}": method for key, method in methods.items()}
    server.add_generic_rpc_handlers([_Router(paths)])
