"""grpc.reflection.v1alpha: the stock servicer, registered as every other service is."""

from collections.abc import Collection
from typing import Any

from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from lodserve_server.services.rpc import Method, bidi_stream


class ReflectionService:
    name = reflection.SERVICE_NAME

    def __init__(self, services: Collection[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer([*services, self.name])

    def methods(self) -> dict[str, Method]:
        answer: Any = self._servicer.ServerReflectionInfo  # Its stub says coroutine; it yields.
        return {"ServerReflectionInfo": bidi_stream(ServerReflectionRequest, answer)}
