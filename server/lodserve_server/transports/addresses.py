"""How a listening address is written, and why one cannot be had."""

import errno

from lodserve_proto.errors import UnavailableError


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen_error(host: str, port: int, flag: str, cause: Exception) -> UnavailableError:
    reason = getattr(cause, "strerror", None) or str(cause)
    if getattr(cause, "errno", None) == errno.EADDRINUSE:
        reason = f"the port is already in use; stop what holds it, or choose another {flag}"
    return UnavailableError(f"cannot listen on {format_address(host, port)}: {reason}")
