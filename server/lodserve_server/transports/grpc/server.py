"""The gRPC server: its services, its ports, and how it stops."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import grpc

from lodserve_server.access.policy import Access
from lodserve_server.calls.backend import Backend
from lodserve_server.transports.addresses import format_address
from lodserve_server.transports.grpc.counts import MethodCounts
from lodserve_server.transports.grpc.health import HealthService
from lodserve_server.transports.grpc.health_port import health_port
from lodserve_server.transports.grpc.internals import hide_lost_replies
from lodserve_server.transports.grpc.listening import listen, listen_unix
from lodserve_server.transports.grpc.oip.service import OipService
from lodserve_server.transports.grpc.options import grpc_options
from lodserve_server.transports.grpc.reflection import ReflectionService
from lodserve_server.transports.grpc.router import add_service
from lodserve_server.transports.grpc.v1.service import InferenceService


@dataclass(frozen=True)
class GrpcServer:
    address: str
    health_address: str | None
    counts: MethodCounts
    _server: grpc.aio.Server
    _backend: Backend

    async def drain(self) -> None:
        """Gives the accepted calls their grace time, and then stops.

        gRPC's own grace closes a socket straight after its last reply, and a reset can then cut
        that reply off. If it begins after the replies, it first pings each client and waits.
        """
        grace = self._backend.settings.grace
        deadline = time.monotonic() + grace
        with suppress(TimeoutError):
            await asyncio.wait_for(self._backend.gate.drained(), grace)
        await self._server.stop(max(deadline - time.monotonic(), 0))


@asynccontextmanager
async def serving_grpc(backend: Backend, access: Access) -> AsyncIterator[GrpcServer]:
    settings, gate = backend.settings, backend.gate
    hide_lost_replies()
    server = grpc.aio.server(options=grpc_options(settings))
    own, oip = InferenceService(backend), OipService(backend)
    reflection = ReflectionService([own.name, HealthService.name], {oip.name: oip.declaration})
    health = HealthService([own.name, oip.name], backend.stopping, backend.liveness).methods(gate)
    counts: MethodCounts = {}
    for name, methods in [
        (own.name, own.methods()),
        (oip.name, oip.methods()),
        (reflection.name, reflection.methods(gate)),
        (HealthService.name, health),
    ]:
        add_service(server, name, methods, counts, access.tokens)

    async with AsyncExitStack() as stack:
        tls = access.certificates.for_grpc() if access.certificates else None
        port = listen(server, settings.host, settings.port, "--port", tls)
        if settings.unix:
            stack.enter_context(listen_unix(server, settings.unix))
        await server.start()
        stack.push_async_callback(server.stop, None)
        health_address = None
        if settings.health_port is not None:
            probes = health_port(settings.host, settings.health_port, health["Check"])
            health_address = await stack.enter_async_context(probes)
        address = format_address(settings.host, port)
        yield GrpcServer(address, health_address, counts, server, backend)
