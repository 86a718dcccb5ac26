"""Keeps each session on one server, which alone has its state."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import grpc

from lodserve import _channel
from lodserve._grpc_internals import could_not_connect
from lodserve_proto.codec import SERVICE
from lodserve_proto.errors import CancelledError


class Route(NamedTuple):
    """A channel, with its two methods of inference."""

    channel: Any
    run: Any
    run_stream: Any

    @classmethod
    def over(cls, channel: Any) -> "Route":
        run = channel.unary_unary(f"/{SERVICE}/Run")
        return cls(channel, run, channel.stream_stream(f"/{SERVICE}/RunStream"))


class Affinity:
    """Gives a session the channel that prefers its server.

    The session's name chooses the server, so every client with the same addresses chooses alike.
    If the server is gone, gRPC moves its channel to the next, and stays there while that one works.
    """

    def __init__(
        self, addresses: Sequence[str], shared: Route, connect: Callable[[str], Any]
    ) -> None:
        self._addresses = addresses
        self._shared = shared if _channel.is_one_server(addresses) else None
        self._connect = connect
        self._lock = threading.Lock()
        self._targets: dict[str, str] | None = (
            None  # For each server, a target that lists it first.
        )
        self._routes: dict[str, Route] = {}
        self._is_closed = False

    @property
    def is_resolved(self) -> bool:
        return bool(self._shared or self._targets)

    def resolve(self) -> dict[str, str]:
        """Looks up the servers if need be, which blocks."""
        targets = self._targets = self._targets or _channel.ordered_targets(self._addresses)
        return targets

    def route(self, session: str) -> Route:
        if self._shared:
            return self._shared
        targets = self.resolve()
        server = max(
            targets, key=lambda each: hashlib.sha256(f"{each} {session}".encode()).digest()
        )
        with self._lock:
            if self._is_closed:
                raise CancelledError("the client is closed")
            if (target := targets[server]) not in self._routes:
                self._routes[target] = Route.over(self._connect(target))
            return self._routes[target]

    def note_failure(self, error: grpc.RpcError) -> None:
        """A new look-up could move sessions, so there is one only once all servers are gone."""
        if could_not_connect(error):
            self._targets = None

    def close(self) -> list[Any]:
        """Returns the channels, for the caller to close."""
        with self._lock:
            self._is_closed = True
            return [route.channel for route in self._routes.values()]
