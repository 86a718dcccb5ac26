"""From a caller's addresses to a gRPC target and its options."""

import json
import re
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from lodserve_proto.codec import SERVICE
from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.wording import shown

DEFAULT_PORT = 8001

_GRPC_SCHEMES = ("dns:", "ipv4:", "ipv6:", "unix:", "unix-abstract:")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\s]+))(?::(?P<port>\d{1,5}))?")

# Calls change nothing on a server, so all may be repeated. A stopping server cancels those that it
# has not yet seen. RESOURCE_EXHAUSTED is left out, since gRPC's own "too large" has that code.
RETRIED_CODES = ("UNAVAILABLE", "CANCELLED")

_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},
    "methodConfig": [
        {
            "name": [{}],
            "retryPolicy": {
                "maxAttempts": 3,
                "initialBackoff": "0.02s",
                "backoffMultiplier": 3,
                "maxBackoff": "0.06s",
                "retryableStatusCodes": RETRIED_CODES,
            },
        },
        # No retries: gRPC would keep a stream's frames in order to send them again.
        {"name": [{"service": SERVICE, "method": "RunStream"}]},
    ],
}

OPTIONS = [
    # The server's limits are the only ones, so that raising them takes one flag.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # By default the pauses grow to two minutes, for which a restarted server would go unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise a new client inherits the failed connection of an older one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    # By default a request above 256 KiB is never retried.
    ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),
    # In the default 30 seconds, a rolling update could replace every address of a name.
    ("grpc.dns_min_time_between_resolutions_ms", 5000),
    # A box that loses power sends no reset. These notice in time to retry within 30 seconds.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def as_addresses(given: object) -> list[str]:
    addresses: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not addresses or not all(isinstance(address, str) for address in addresses):
        raise InvalidArgumentError(
            f"address {shown(given)} must be a string such as localhost:8001, or a list of them"
        )
    return addresses


def grpc_target(addresses: Sequence[str]) -> str:
    if len(addresses) == 1 and addresses[0].startswith(_GRPC_SCHEMES):
        return addresses[0]
    endpoints = [_split(address) for address in addresses]
    if len(endpoints) == 1:
        return f"dns:///{_join(*endpoints[0])}"
    # gRPC takes a fixed list only as literals of one family.
    resolved = [(_resolve(host), port) for host, port in endpoints]
    if not any(":" in ip for ip, _ in resolved):
        return "ipv4:" + ",".join(_join(ip, port) for ip, port in resolved)
    return "ipv6:" + ",".join(
        _join(ip if ":" in ip else f"::ffff:{ip}", port) for ip, port in resolved
    )


def name_options(addresses: Sequence[str], server_name: str | None) -> list[tuple[str, str]]:
    """The name that a certificate must have. gRPC checks one for all the servers of a channel."""
    if not server_name and len(addresses) > 1:
        server_name = _join(*_split(addresses[0]))
    return [("grpc.default_authority", server_name)] if server_name else []


def _split(address: str) -> tuple[str, int]:
    match = _HOST_AND_PORT.fullmatch(address.strip())
    if not match or not 0 < (port := int(match["port"] or DEFAULT_PORT)) < 65536:
        raise InvalidArgumentError(
            f"address {shown(address)} must be host:port, such as localhost:8001 or [::1]:8001"
        )
    return match["ipv6"] or match["host"], port


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"cannot resolve {shown(host)}: {error}") from None
    # IPv4 first, as servers listen on it by default.
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
