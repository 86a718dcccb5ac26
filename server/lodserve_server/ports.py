"""Listening addresses, and why one cannot be had."""

import errno
import socket

import grpc

from lodserve_proto.errors import UnavailableError


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_error(host: str, port: int, flag: str, cause: Exception) -> UnavailableError:
    reason = getattr(cause, "strerror", None) or str(cause)
    if getattr(cause, "errno", None) == errno.EADDRINUSE:
        reason = f"the port is already in use; stop what holds it, or choose another {flag}"
    return UnavailableError(f"cannot listen on {format_address(host, port)}: {reason}")


def listen(server: grpc.aio.Server, host: str, port: int) -> int:
    """Returns the port."""
    try:
        _try_binding(host, port)
        return server.add_insecure_port(format_address(host, port))
    except (OSError, UnicodeError, RuntimeError) as error:
        raise listen_error(host, port, "--port", error) from None


def _try_binding(host: str, port: int) -> None:
    """gRPC does not say why a bind failed, and shares a name's addresses with another server."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    failures = 0
    for family, kind, _, _, address in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            # localhost may name ::1 on a machine without IPv6.
            failures += 1
            if error.errno == errno.EADDRINUSE or failures == len(found):
                raise
