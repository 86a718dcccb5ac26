"""The HTTP server: its routes, its port, and how it stops."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from lodserve_server.access.policy import Access
from lodserve_server.calls.backend import Backend
from lodserve_server.transports.addresses import format_address
from lodserve_server.transports.http.router import Router
from lodserve_server.transports.http.routes import Routes

# Each module of routes has its `routes` here.
_GROUPS: list[Callable[[Backend], Routes]] = []


@asynccontextmanager
async def serving_http(backend: Backend, access: Access, port: int) -> AsyncIterator[str]:
    routes = {key: route for group in _GROUPS for key, route in group(backend).items()}
    handler = web.Server(Router(routes, access.tokens).handle, access_log=None)
    host = backend.settings.host
    server = await asyncio.get_running_loop().create_server(handler, host, port)
    try:
        yield f"http://{format_address(host, server.sockets[0].getsockname()[1])}"
    finally:
        server.close()
