"""Accepts connections, bounds their number, and closes those that stay silent."""

import asyncio
import errno
import logging
import math
import socket
import ssl
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any, NoReturn

from aiohttp import web

from lodserve_proto.errors import DeadlineExceededError
from lodserve_server.logs import fields
from lodserve_server.overload.slow_clients import SlowClientMonitor
from lodserve_server.settings import Settings
from lodserve_server.transports.addresses import listen_error
from lodserve_server.transports.http.connection import Connection
from lodserve_server.transports.http.counts import HttpCounts

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.02
# A connection that has waited for less may have a request on its way, so it keeps its place.
_SAFE_SECONDS = 1.0
_FLUSH_SECONDS = 0.5


class Listener:
    """It accepts connections itself, so that each handshake counts and gets today's certificate."""

    def __init__(
        self,
        server: web.Server,
        settings: Settings,
        tls: Callable[[], ssl.SSLContext] | None,
        clients: SlowClientMonitor,
        counts: HttpCounts,
    ) -> None:
        self._server = server
        self._settings = settings
        self._tls = tls
        self._clients = clients
        self._counts = counts
        self._connections: set[Connection] = set()
        self._handshakes: dict[Connection, asyncio.Task[None]] = {}
        self._has_connections = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, sockets: list[socket.socket]) -> None:
        self._spawn(self._watch())
        for each in sockets:
            self._spawn(self._accept(each))

    async def stop(self) -> None:
        """Closes each connection once its last reply has left, or else after a moment."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        give_up = monotonic() + _FLUSH_SECONDS
        while self._connections and monotonic() < give_up:
            for connection in list(self._connections):
                if not connection.is_answering:
                    connection.force_close()
            await asyncio.sleep(_RETRY_SECONDS)
        for connection in list(self._connections):
            connection.abort()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listening: socket.socket) -> NoReturn:
        linger = self._settings.client_timeout
        while True:
            try:
                accepted, address = await _next_connection(listening)
            except (OSError, MemoryError) as error:
                log.warning("cannot accept a connection", extra=fields(error=str(error)))
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with ExitStack() as unless_stopped:
                unless_stopped.enter_context(accepted)
                while len(self._connections) >= self._settings.max_connections:
                    if not self._make_room():
                        await asyncio.sleep(_RETRY_SECONDS)
                unless_stopped.pop_all()
            connection = Connection(
                self._server, address, linger, self._counts.count_malformed, self._forget
            )
            self._connections.add(connection)
            self._counts.connections = len(self._connections)
            self._has_connections.set()
            self._handshakes[connection] = self._spawn(self._open(connection, accepted))

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self._tls() if self._tls else None,
                ssl_handshake_timeout=self._settings.client_timeout if self._tls else None,
            )
        except BaseException as error:
            self._forget(connection)
            if not isinstance(error, OSError):
                raise
            if isinstance(error, ssl.SSLError):
                facts = fields(peer=connection.peer, error=error.reason)
                log.warning("handshake failed", extra=facts)
        finally:
            del self._handshakes[connection]

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._counts.connections = len(self._connections)

    def _make_room(self) -> bool:
        """Closes the connection that has waited longest for a request, if there is one."""
        waiting = (each for each in self._connections if not each.is_answering)
        oldest = min(waiting, key=lambda each: each.since, default=None)
        if oldest is None or monotonic() - oldest.since < _SAFE_SECONDS:
            return False
        self._close(oldest)
        return True

    def _close(self, connection: Connection) -> None:
        if handshake := self._handshakes.get(connection):
            handshake.cancel()
        connection.abort()
        self._forget(connection)

    async def _watch(self) -> NoReturn:
        """The gate watches a request from its headers on, and this watches the time between."""
        while True:
            await self._has_connections.wait()
            await asyncio.sleep(min(self._settings.client_timeout / 4, 1))
            with suppress(MemoryError):
                for connection in [each for each in self._connections if not each.is_answering]:
                    self._check(connection)
            if not self._connections:
                self._has_connections.clear()

    def _check(self, connection: Connection) -> None:
        patience = self._settings.client_timeout
        if connection.is_kept_alive:
            patience = self._settings.idle_timeout or math.inf
        if monotonic() - connection.since <= patience:
            return
        if connection.is_within_head:
            self._clients.record(connection.peer, "slow_request")
            message = f"the headers did not arrive within {patience:g} s (--client-timeout)"
            connection.refuse(DeadlineExceededError(message))
        else:
            self._close(connection)


async def _next_connection(listening: socket.socket) -> tuple[socket.socket, Any]:
    """uvloop accepts one connection in each of its turns, which is too few when turns are long."""
    try:
        return listening.accept()
    except BlockingIOError:
        return await asyncio.get_running_loop().sock_accept(listening)


def bind(host: str, port: int, stack: ExitStack) -> list[socket.socket]:
    """Binds every address of `host` to one port. Like gRPC, it skips one that is unusable."""
    sockets: list[socket.socket] = []
    try:
        found = dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        for number, (family, _, _, _, address) in enumerate(found, 1):
            try:
                listening = socket.create_server(
                    (address[0], port, *address[2:]),
                    family=family,
                    backlog=socket.SOMAXCONN,
                    dualstack_ipv6=address[0] == "::",
                )
            except OSError as error:
                if error.errno == errno.EADDRINUSE or (number == len(found) and not sockets):
                    raise
            else:
                sockets.append(stack.enter_context(listening))
                listening.setblocking(False)
                port = listening.getsockname()[1]
    except (OSError, ValueError) as error:
        raise listen_error(host, port, "--http-port", error) from None
    return sockets
