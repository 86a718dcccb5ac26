"""grpc.health.v1.

The stock servicer never ends a Watch, so one watching client would hold every graceful stop for
the whole grace time.
"""

import asyncio
from collections.abc import AsyncIterator, Collection

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name
from lodserve_server.services.rpc import Context, Method, query, server_stream


class HealthService:
    name = "grpc.health.v1.Health"

    def __init__(self, services: Collection[str], stopping: asyncio.Event) -> None:
        self._services = ["", *services]
        self._stopping = stopping

    def methods(self) -> dict[str, Method]:
        return {
            "Check": query(HealthCheckRequest, self._check),
            "Watch": server_stream(HealthCheckRequest, self._watch),
        }

    def _check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._services:
            raise NotFoundError(unknown_name("service", request.service, self._services[1:]))
        return self._status(request.service)

    async def _watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        yield (first := self._status(request.service))
        await self._stopping.wait()
        if (last := self._status(request.service)) != first:
            yield last

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if self._stopping.is_set() else "SERVING")
