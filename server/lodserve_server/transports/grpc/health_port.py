"""A port for probes, which may have no certificate or, like the kubelet's, no TLS at all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from lodserve_server.transports.addresses import format_address
from lodserve_server.transports.grpc.health import HealthService
from lodserve_server.transports.grpc.listening import listen
from lodserve_server.transports.grpc.methods import Method
from lodserve_server.transports.grpc.options import backlog_options
from lodserve_server.transports.grpc.router import add_service

# Anyone may connect, so a connection gets little.
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 1024),
    ("grpc.max_concurrent_streams", 4),
    *backlog_options(128),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_age_ms", 10_000),
    ("grpc.max_connection_age_grace_ms", 10_000),
]


@asynccontextmanager
async def health_port(host: str, port: int, check: Method) -> AsyncIterator[str]:
    """Yields its address. `check` is the main port's, so both give one answer and one count."""
    server = grpc.aio.server(options=_OPTIONS)
    add_service(server, HealthService.name, {"Check": check}, {}, None)
    address = format_address(host, listen(server, host, port, "--health-port"))
    await server.start()
    try:
        yield address
    finally:
        await server.stop(None)
