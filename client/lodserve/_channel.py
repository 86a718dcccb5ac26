"""From a caller's addresses to a gRPC target and its options."""

import json
import re
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.wording import shown

DEFAULT_PORT = 8001

_GRPC_SCHEMES = ("dns:", "ipv4:", "ipv6:", "unix:", "unix-abstract:")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/\s]+))(?::(?P<port>\d{1,5}))?")

OPTIONS = [
    # The server's limits are the only ones, so that raising them takes one flag.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # By default the pauses grow to two minutes, for which a restarted server would go unused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Otherwise a new client inherits the failed connection of an older one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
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
