"""Binds a gRPC server to a port or a Unix socket."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import grpc

from lodserve_proto.errors import UnavailableError
from lodserve_server.transports.addresses import format_address, listen_error

_MAX_SOCKET_PATH = 107


def listen(
    server: grpc.aio.Server,
    host: str,
    port: int,
    flag: str,
    tls: grpc.ServerCredentials | None = None,
) -> int:
    """Binds a TCP port and returns its number. Errors name `flag` as the option to change."""
    try:
        _try_binding(host, port)
        address = format_address(host, port)
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except (OSError, UnicodeError, RuntimeError) as error:
        raise listen_error(host, port, flag, error) from None


@contextmanager
def listen_unix(server: grpc.aio.Server, path: Path) -> Iterator[None]:
    """Binds a Unix socket, and removes its file on exit. Exit only after the server has stopped."""
    try:
        if len(bytes(path)) > _MAX_SOCKET_PATH:
            raise OSError(f"a socket's path may have at most {_MAX_SOCKET_PATH} bytes")
        _remove_stale_socket(path)
        # gRPC does not say why a bind failed, so bind once ourselves to get the reason.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(bytes(path))
        path.unlink()
        server.add_insecure_port(f"unix:{quote(bytes(path))}")
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnavailableError(f"cannot listen on unix:{path}: {reason}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # A new server may have taken the path already.
            _remove_stale_socket(path)


def _remove_stale_socket(path: Path) -> None:
    """Removes a socket file that nobody listens on, and raises an error for any other file.

    gRPC itself would replace the socket even while another server listens on it.
    """
    if not os.path.lexists(path):
        return
    if path.is_symlink() or not path.is_socket():
        raise OSError("it exists and is not a socket; remove it, or choose another --unix")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(bytes(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except BlockingIOError:
            pass  # A server listens on the socket, but its backlog is full.
    raise OSError("the socket is already in use; stop what holds it, or choose another --unix")


def _try_binding(host: str, port: int) -> None:
    """Binds and releases each address of `host`, to raise the errors that gRPC would hide.

    gRPC does not say why a bind failed. It also succeeds if only some of a name's addresses are
    free, which would split the name between two servers.
    """
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    failures = 0
    for family, kind, _, _, address in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            # One unusable address is allowed, as localhost may include ::1 on a machine without
            # IPv6.
            failures += 1
            if error.errno == errno.EADDRINUSE or failures == len(found):
                raise
