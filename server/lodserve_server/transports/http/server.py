"""The HTTP server: its routes, its port, and how it stops."""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from aiohttp import web

from lodserve_proto.errors import UnavailableError
from lodserve_server.access.policy import Access
from lodserve_server.calls.backend import Backend
from lodserve_server.transports.addresses import format_address
from lodserve_server.transports.http import console
from lodserve_server.transports.http.counts import HttpCounts
from lodserve_server.transports.http.listener import Listener, bind
from lodserve_server.transports.http.oip import service as oip
from lodserve_server.transports.http.router import Router
from lodserve_server.transports.http.routes import Routes
from lodserve_server.transports.http.v1 import deepstack
from lodserve_server.transports.http.v1 import service as v1

# Each module of routes has its `routes` here.
_GROUPS: list[Callable[[Backend], Routes]] = [
    v1.routes,
    deepstack.routes,
    oip.routes,
    console.routes,
]


class HttpServer(NamedTuple):
    url: str
    counts: HttpCounts


@asynccontextmanager
async def serving_http(backend: Backend, access: Access, port: int) -> AsyncIterator[HttpServer]:
    """The port stays open while the gate drains, so that probes and new calls get their 503."""
    settings, counts = backend.settings, HttpCounts()
    routes = {key: route for group in _GROUPS for key, route in group(backend).items()}
    router = Router(routes, settings, access.tokens, backend.stopping, counts)
    server = web.Server(router.handle, handler_cancellation=True)
    tls = access.certificates.for_http if access.certificates else None
    listener = Listener(server, settings, tls, backend.gate.clients, counts)
    with ExitStack() as stack:
        sockets = bind(settings.host, port, stack)
        listener.start(sockets)
        try:
            address = format_address(settings.host, sockets[0].getsockname()[1])
            yield HttpServer(f"{'https' if tls else 'http'}://{address}", counts)
        finally:
            router.cancel_all(UnavailableError("the server stopped before it answered (--grace)"))
            await listener.stop()
