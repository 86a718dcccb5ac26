"""Turns a caller's addresses into a gRPC target and its channel options."""

import ipaddress
import json
import re
import secrets
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from lodserve_proto.codec import SERVICE
from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.wording import shown

DEFAULT_PORT = 8001

_UNIX_SCHEMES = ("unix:", "unix-abstract:")
_GRPC_SCHEMES = ("dns:", "ipv4:", "ipv6:", *_UNIX_SCHEMES)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\s]+))(?::(?P<port>\d{1,5}))?")

# Every call may be repeated: only a session's calls change anything, and they carry an id. A
# stopping server cancels the calls that it has not yet seen. RESOURCE_EXHAUSTED is left out, since
# gRPC's own "too large" has that code.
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
        # A stream has no retry policy, or gRPC would keep its frames in order to send them again.
        {"name": [{"service": SERVICE, "method": "RunStream"}]},
    ],
}

OPTIONS = [
    # The server's limits are the only ones, so that raising them takes one flag.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # By default the pauses between reconnections grow to two minutes, and a restarted server would
    # go unused for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # With gRPC's shared pool, a new client would inherit the failed connection of an older one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    # By default a request above 256 KiB is never retried.
    ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),
    # By default gRPC waits 30 seconds to resolve a name again, and a rolling update could replace
    # every address in that time.
    ("grpc.dns_min_time_between_resolutions_ms", 5000),
    # A box that loses power sends no reset. Pings detect that soon enough for a retry within the
    # default timeout.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


# The channels of sessions stay with the first server that they reach.
SESSION_OPTIONS = [
    *(option for option in OPTIONS if option[0] != "grpc.service_config"),
    (
        "grpc.service_config",
        json.dumps(_SERVICE_CONFIG | {"loadBalancingConfig": [{"pick_first": {}}]}),
    ),
    # By default gRPC also tries the next server after 250 ms. This is the longest wait it allows.
    ("grpc.happy_eyeballs_connection_attempt_delay_ms", 2000),
    # An idle channel would disconnect, and then choose its server anew.
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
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
    return _fixed_target([(_resolve(host), port) for host, port in endpoints])


def is_one_server(addresses: Sequence[str]) -> bool:
    """Whether the addresses can only ever lead to one server."""
    if len(addresses) > 1:
        return False
    if addresses[0].startswith(_GRPC_SCHEMES):
        return not addresses[0].startswith("dns:") and "," not in addresses[0]
    try:
        ipaddress.ip_address(_split(addresses[0])[0])
    except ValueError:
        return False
    return True


def ordered_targets(addresses: Sequence[str]) -> dict[str, str]:
    """Returns a target for each server, which lists that server first and then the others."""
    target = grpc_target(addresses)
    scheme, _, listed = target.partition(":")
    try:
        if scheme != "dns":
            servers = sorted({_split(each) for each in listed.lstrip("/").split(",")})
        elif name := dns_name(target):
            host, port = _split(name)
            servers = [(ip, port) for ip in sorted(set(_resolve_all(host)))]
        else:
            servers = []
    except (InvalidArgumentError, UnavailableError):
        servers = []  # gRPC may still reach it, as through a proxy.
    if len(servers) < 2:
        return {"": target}
    return {
        _join(*each): _fixed_target(servers[n:] + servers[:n]) for n, each in enumerate(servers)
    }


def dns_name(target: str) -> str | None:
    """The host and port of a target that the system's resolver looks up."""
    match = re.fullmatch(r"dns:(?:///)?([^/]+)", target)
    return match[1] if match else None


def _fixed_target(resolved: Sequence[tuple[str, int]]) -> str:
    # gRPC takes a fixed list only as literals of one family.
    if not any(":" in ip for ip, _ in resolved):
        return "ipv4:" + ",".join(_join(ip, port) for ip, port in resolved)
    return "ipv6:" + ",".join(
        _join(ip if ":" in ip else f"::ffff:{ip}", port) for ip, port in resolved
    )


def name_options(addresses: Sequence[str], server_name: str | None) -> list[tuple[str, str]]:
    """Sets the name that a certificate must have. gRPC checks one name for a whole channel."""
    if not server_name and len(addresses) > 1:
        server_name = _join(*_split(addresses[0]))
    return [("grpc.default_authority", server_name)] if server_name else []


def user_agent_options(target: str) -> list[tuple[str, str]]:
    """Gives a channel on a Unix socket a user agent of its own.

    The server takes turns among its callers. gRPC gives all peers on a Unix socket the same name,
    so the server tells them apart by their user agents.
    """
    if not target.startswith(_UNIX_SCHEMES):
        return []
    return [("grpc.primary_user_agent", f"lodserve/{secrets.token_hex(8)}")]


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
    return _resolve_all(host)[0]


def _resolve_all(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"cannot resolve {shown(host)}: {error}") from None
    # IPv4 addresses are preferred, because servers listen on IPv4 by default.
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return [str(entry[4][0]) for entry in ipv4 or found]
