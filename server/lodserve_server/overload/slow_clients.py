"""Drops the clients that stall: in an upload, between frames, or over a reply they do not read."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from time import monotonic
from typing import Protocol, TypeAlias

from lodserve_proto import errors
from lodserve_server.logs import fields
from lodserve_server.overload.link import Link
from lodserve_server.overload.memory import SHORT_OF_MEMORY, Pressure
from lodserve_server.settings import Settings

log = logging.getLogger(__name__)

# Closes the connections of these peers.
HangUp: TypeAlias = Callable[[Collection[str]], None]

_DROP_REASONS = ("slow_request", "unread_reply", "idle_stream", "memory")
# While others are being refused, a slow client gets this share of its time.
_CROWDED_PATIENCE = 0.1


class Client(Protocol):
    """A call that the server may be waiting for."""

    @property
    def link(self) -> Link: ...

    @property
    def is_query(self) -> bool: ...

    @property
    def owes_replies(self) -> bool: ...


class SlowClientMonitor:
    """The gate's tickets note here whom they wait for, and the gate's timer calls `check`."""

    def __init__(self, settings: Settings, hang_up: HangUp) -> None:
        self._settings = settings
        self._hang_up = hang_up
        self._interrupting: dict[Client, asyncio.Task[None]] = {}
        self.dropped: Counter[str] = Counter(dict.fromkeys(_DROP_REASONS, 0))
        # Each maps a client to the time when the wait began.
        self.awaiting_request: dict[Client, float] = {}
        self.awaiting_frame: dict[Client, float] = {}
        self.sending: dict[Client, float] = {}

    def is_waiting(self) -> bool:
        return bool(self.awaiting_request or self.awaiting_frame or self.sending)

    def forget(self, client: Client) -> None:
        self.awaiting_request.pop(client, None)
        self.awaiting_frame.pop(client, None)
        self.sending.pop(client, None)

    def record(self, peer: str, reason: str) -> None:
        self.dropped[reason] += 1
        log.warning("dropped a client", extra=fields(peer=peer, reason=reason))

    def check(self, pressure: Pressure, *, crowded: bool) -> None:
        if pressure >= Pressure.SEVERE:
            self._cut_off_uploads(pressure)
        patience = self._settings.client_timeout * (_CROWDED_PATIENCE if crowded else 1)
        if slow := _waiting_longer(self.awaiting_request, patience):
            message = f"the request did not arrive within {patience:g} s (--client-timeout)"
            self._drop(slow, "slow_request", errors.DeadlineExceededError(message))
        if stalled := _waiting_longer(self.sending, patience):
            for client in stalled:
                self.record(client.link.peer, "unread_reply")
                # We cannot close a Unix connection, so mark the call to count it only once.
                self.sending[client] = math.inf
            self._hang_up([client.link.peer for client in stalled])
        if most := self._settings.idle_timeout:
            silent = _waiting_longer(self.awaiting_frame, most)
            if idle := [client for client in silent if not client.owes_replies]:
                message = f"the stream was idle for {most:g} s (--idle-timeout)"
                self._drop(idle, "idle_stream", errors.DeadlineExceededError(message))

    def _cut_off_uploads(self, pressure: Pressure) -> None:
        """Drops the newer half, as their sizes are unknown. Queries and streams go last."""
        clients = [client for client in self.awaiting_request if not client.is_query]
        if pressure is Pressure.CRITICAL and len(clients) <= 1:
            clients += [client for client in self.awaiting_request if client.is_query]
            clients += self.awaiting_frame
        clients = clients[len(clients) // 2 :]
        self._drop(clients, "memory", errors.OverloadedError(SHORT_OF_MEMORY))
        if stalled := [client.link.peer for client in clients if client in self.sending]:
            self._hang_up(stalled)

    def _drop(self, clients: Iterable[Client], reason: str, error: errors.LodserveError) -> None:
        for client in clients:
            if client not in self._interrupting:
                self.record(client.link.peer, reason)
                self._interrupting[client] = asyncio.create_task(self._interrupt(client, error))

    async def _interrupt(self, client: Client, error: errors.LodserveError) -> None:
        try:
            # The message may have arrived since the check.
            if client in self.awaiting_request or client in self.awaiting_frame:
                await client.link.interrupt(error)
        finally:
            del self._interrupting[client]


def _waiting_longer(waiting: Mapping[Client, float], seconds: float) -> list[Client]:
    cutoff = monotonic() - seconds
    return [client for client, since in waiting.items() if since < cutoff]
