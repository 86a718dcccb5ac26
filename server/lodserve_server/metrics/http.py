"""An HTTP server that stalled peers can neither block nor swell.

prometheus_client's server does TLS handshakes on its one accepting thread, starts threads without
limit and cannot change its certificate.
"""

import io
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

MOST_CONNECTIONS = 16
_SECONDS_PER_CONNECTION = 10.0
_LONGEST_REQUEST = 16384


class _Handler(WSGIRequestHandler):
    def handle(self) -> None:
        head = bytearray()
        while not head.endswith((b"\n\r\n", b"\n\n")):
            if not (line := self.rfile.readline(_LONGEST_REQUEST - len(head))):
                return
            head += line
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class HttpServer(ThreadingMixIn, WSGIServer):
    """One thread and one request for each connection. When full, it hangs up on the oldest."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, tls: Callable[[], ssl.SSLContext] | None) -> None:
        self._tls = tls
        self._deadlines: dict[socket.socket, float] = {}  # Oldest first.
        self._changed = threading.Condition()
        self.address_family, *_, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        super().__init__((str(address[0]), port), _Handler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = super().get_request()
        if self._tls:  # The handshake happens at the first read, on the connection's thread.
            connection = self._tls().wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        with self._changed:
            while len(self._deadlines) >= MOST_CONNECTIONS:
                _hang_up(next(iter(self._deadlines)))
                self._changed.wait()
            self._deadlines[connection] = time.monotonic() + _SECONDS_PER_CONNECTION
        return connection, peer

    def service_actions(self) -> None:
        with self._changed:
            for connection, deadline in self._deadlines.items():
                if deadline < time.monotonic():
                    _hang_up(connection)

    def shutdown_request(self, request: Any) -> None:
        # The socket is forgotten before it closes, because its descriptor may then be reused.
        with self._changed:
            self._deadlines.pop(request, None)
            self._changed.notify()
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # The peer causes socket errors.
            super().handle_error(request, client_address)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        # SSLSocket.shutdown would remove the TLS state while another thread is using it.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
