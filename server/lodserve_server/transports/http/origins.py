"""Keeps web pages of other origins from using the server through their visitors' browsers."""

import ipaddress
import re
import socket
from collections.abc import Mapping

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.access.policy import is_beyond_loopback
from lodserve_server.settings import Settings
from lodserve_server.transports.http.responses import ForbiddenError

# The public DNS has no names under these, so no stranger can point one at this box.
_PRIVATE_SUFFIXES = (
    ".home",
    ".home.arpa",
    ".internal",
    ".lan",
    ".local",
    ".localdomain",
    ".localhost",
    ".svc",
)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_LONGEST_QUOTE = 100


class Origins:
    def __init__(self, settings: Settings) -> None:
        given = settings.allowed_origins or ""
        self._allowed = {_parse_origin(each) for each in given.replace(",", " ").split()}
        self._allows_all = "*" in self._allowed
        listed = (_name_in(origin.partition("://")[2]) for origin in self._allowed)
        self._names = {socket.gethostname().lower(), settings.host.lower(), *listed}
        # A page under a rebound name has no token, and the certificate is not for its name.
        self._takes_any_name = self._allows_all or bool(settings.token_file or settings.tls_cert)
        self._is_on_network = is_beyond_loopback(settings.host)

    def check(self, headers: Mapping[str, str], *, is_open: bool) -> str | None:
        """Raises `ForbiddenError`, or returns the request's origin if its reply needs CORS."""
        origin, host = headers.get("Origin"), headers.get("Host", "").lower()
        if origin is not None:
            if origin in self._allowed or (self._allows_all and origin.isascii()):
                return origin
            # The scheme may differ, behind a proxy that ends TLS.
            if not host or origin.partition("://")[2] != host:
                raise ForbiddenError(
                    f"pages from {origin[:_LONGEST_QUOTE]!r} may not use this server; "
                    "list their origin in --allowed-origins"
                )
        # Probes come under any name, and an open route tells nothing that is private.
        if self._takes_any_name or is_open or self._is_own(_name_in(host)):
            return None
        if self._is_on_network and not _may_be_browser(headers):
            return None
        wanted = (origin or f"http://{host}")[:_LONGEST_QUOTE]
        raise ForbiddenError(
            f"this server does not know the name {_name_in(host)[:_LONGEST_QUOTE]!r}, which may "
            f"be DNS rebinding; if the name is yours, set --allowed-origins {wanted!r}"
        )

    def _is_own(self, name: str) -> bool:
        if name in self._names or "." not in name or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return False
        return True


def cors_headers(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def preflight_headers(headers: Mapping[str, str]) -> dict[str, str]:
    # The wildcard does not cover Authorization.
    answer = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": "*, Authorization",
        "Access-Control-Max-Age": "600",
    }
    if "Access-Control-Request-Private-Network" in headers:
        answer["Access-Control-Allow-Private-Network"] = "true"
    return answer


def _may_be_browser(headers: Mapping[str, str]) -> bool:
    """A page's GET to its own origin has no Origin, but its browser adds the other two."""
    return (
        "Origin" in headers
        or "Accept-Language" in headers
        or headers.get("User-Agent", "").startswith("Mozilla/")
    )


def _name_in(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdecimal() else host).removesuffix(".")


def _parse_origin(text: str) -> str:
    """Returns the origin as a browser writes it."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise InvalidArgumentError(
            f"--allowed-origins takes * or origins such as https://example.com:8123, not {text!r}"
        )
    default = _DEFAULT_PORT.fullmatch(origin)
    return (default[1] or default[2]) if default else origin
