"""grpc.health.v1.

The stock servicer never ends a Watch, so one watching client would hold every graceful stop for
the whole grace time.

The service "liveness" tells whether the server needs a restart, and passes while it is stopping.
Every other name tells whether to send calls here.
"""

import asyncio
from collections.abc import AsyncIterator, Collection

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name
from lodserve_server.calls.liveness import Liveness
from lodserve_server.overload.gate import Gate
from lodserve_server.transports.grpc.call_io import Context
from lodserve_server.transports.grpc.methods import Method, query, watch

_LIVENESS = "liveness"
_MOST_WATCHERS = 1024


class HealthService:
    name = "grpc.health.v1.Health"

    def __init__(
        self, services: Collection[str], stopping: asyncio.Event, liveness: Liveness
    ) -> None:
        self._services = ["", _LIVENESS, *services]
        self._liveness = liveness
        self._stopping = stopping
        self._watchers: set[object] = set()

    def methods(self, gate: Gate) -> dict[str, Method]:
        return {
            "Check": query(gate, HealthCheckRequest, self._check),
            "Watch": watch(gate, HealthCheckRequest, self._watch),
        }

    def _check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._services:
            raise NotFoundError(unknown_name("service", request.service, self._services[1:]))
        return self._status(request.service)

    async def _watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        if len(self._watchers) >= _MOST_WATCHERS:
            # Any other code makes a client shun the server, so strangers could lock everyone out.
            message = f"the server has no room for over {_MOST_WATCHERS} watchers; use Check"
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, message)
        if call := asyncio.current_task():
            self._watchers.add(call)
            call.add_done_callback(self._watchers.discard)
        sent = None
        while True:
            changed = self._liveness.changed
            if (status := self._status(request.service)) != sent:
                yield (sent := status)
            elif self._stopping.is_set():
                return
            else:
                await _either(changed, self._stopping)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        failing = self._liveness.stuck or (service != _LIVENESS and self._stopping.is_set())
        return HealthCheckResponse(status="NOT_SERVING" if failing else "SERVING")


async def _either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
