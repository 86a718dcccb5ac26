"""Closes a client's connection, for which gRPC offers no call."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote


def hang_up(peers: Collection[str]) -> None:
    """`peers` are gRPC's names, such as ipv4:10.0.0.7:51234. Those of a Unix socket have none."""
    wanted = {unquote(peer).partition(":")[2].replace("[", "").replace("]", "") for peer in peers}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if entry.is_socket():
                _shut_if_wanted(int(entry.name), wanted)


def _shut_if_wanted(descriptor: int, wanted: Collection[str]) -> None:
    # A copy, since gRPC may close the descriptor and reuse its number at any time.
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with connection:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            host, port = connection.getpeername()[:2]
            if f"{host.removeprefix('::ffff:')}:{port}" in wanted:
                connection.shutdown(socket.SHUT_RDWR)
