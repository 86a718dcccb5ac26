"""Loads the credentials that the settings name, and warns if the server is left unprotected."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.access.certificates import Certificates
from lodserve_server.access.rotation import reloading
from lodserve_server.access.tokens import Tokens
from lodserve_server.settings import Settings

log = logging.getLogger(__name__)

_REQUIRES = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "tls_client_ca": "tls_cert",
    "metrics_tls": "tls_cert",
}


class Access(NamedTuple):
    """The server's credentials. Each is None unless the settings turn it on."""

    certificates: Certificates | None
    tokens: Tokens | None


@contextmanager
def load_access(settings: Settings) -> Iterator[Access]:
    """Loads the credentials, and reloads them as their files change until the block ends."""
    for given, needed in _REQUIRES.items():
        if getattr(settings, given) and not getattr(settings, needed):
            raise InvalidArgumentError(f"--{given} needs --{needed} too".replace("_", "-"))
    certificates = None
    if settings.tls_cert and settings.tls_key:
        certificates = Certificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    access = Access(certificates, Tokens(settings.token_file) if settings.token_file else None)
    if warning := exposure(settings):
        log.warning("%s", warning)
    with reloading([each for each in access if each]):
        yield access


def summary(settings: Settings) -> str:
    channel = "mutual TLS" if settings.tls_client_ca else "TLS" if settings.tls_cert else "no TLS"
    return f"{channel}, {'token required' if settings.token_file else 'no token'}"


def exposure(settings: Settings) -> str | None:
    """Returns a warning about the most serious exposure to the network, if there is one."""
    if not settings.tls_cert and is_beyond_loopback(settings.host):
        if settings.token_file:
            return (
                f"listening on {settings.host} without TLS: tokens cross the network in clear "
                "text; set --tls-cert and --tls-key"
            )
        return (
            f"listening on {settings.host} with no protection: whoever reaches the port can call "
            "the server and read its traffic; set --tls-cert, --tls-key and --token-file"
        )
    host = settings.metrics_host or settings.host
    if not (settings.no_metrics or settings.metrics_tls) and is_beyond_loopback(host):
        return f"serving /metrics, without TLS, on {host}; set --metrics-tls or --metrics-host"
    return None


def is_beyond_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False  # Binding to this host will fail later, with a clear error.
    addresses = (str(entry[4][0]).removeprefix("::ffff:") for entry in found)
    return not all(ipaddress.ip_address(address).is_loopback for address in addresses)
