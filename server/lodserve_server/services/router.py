"""How a call finds its method."""

from collections.abc import Mapping

import grpc

from lodserve_server.metrics.rpcs import RpcCollector
from lodserve_server.services.rpc import Handler, Method
from lodserve_server.services.traffic import Traffic


class _Router(grpc.GenericRpcHandler):
    """gRPC asks it as soon as headers arrive, so it also sees calls that reach no handler."""

    def __init__(self, methods: Mapping[str, Method], traffic: Traffic) -> None:
        self._routes = {path: (m.handler(traffic), m.counts) for path, m in methods.items()}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "Handler | None":
        route = self._routes.get(handler_call_details.method)
        if route is None:
            return None
        handler, counts = route
        counts.started += 1
        return handler


def add_service(
    server: grpc.aio.Server,
    name: str,
    methods: Mapping[str, Method],
    collector: RpcCollector,
    traffic: Traffic,
) -> None:
    collector.methods |= {(name, key): method.counts for key, method in methods.items()}
    paths = {f"/{name}/{key}": method for key, method in methods.items()}
    server.add_generic_rpc_handlers([_Router(paths, traffic)])
