"""Detects stuck workers. Only a restart of the server can stop a job that never ends."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from typing import NoReturn

from lodserve_kernels.pool import Pool
from lodserve_server.logs import fields

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 0.1


class Liveness:
    """Tracks the workers whose job has run past --stuck-after, for health checks and systemd."""

    def __init__(self, pool: Pool, stuck_after: float) -> None:
        self._pool = pool
        self._stuck_after = stuck_after
        self.stuck: dict[str, str] = {}  # Maps each stuck worker's name to its target.
        self.changed = asyncio.Event()  # Each change sets this event and replaces it.

    async def watch(self) -> None:
        """Checks the workers, then sleeps until the earliest time that one could be stuck."""
        while self._stuck_after:
            pause = _RECHECK_SECONDS
            with suppress(MemoryError):
                pause = max(pause, self._check_workers())
            await asyncio.sleep(pause)

    async def feed_systemd(self) -> None:
        """Notifies systemd's watchdog while no worker is stuck.

        With WatchdogSec=, systemd restarts a service whose notifications stop.
        """
        address, period = os.environ.get("NOTIFY_SOCKET"), os.environ.get("WATCHDOG_USEC", "")
        if address and period.isdecimal() and int(period):
            await self._feed(
                "\0" + address[1:] if address[0] == "@" else address, int(period) / 1e6
            )

    async def _feed(self, address: str, period: float) -> NoReturn:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            while True:
                try:
                    if not self.stuck:
                        sender.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, address)
                except OSError as error:
                    log.warning("cannot reach systemd's watchdog", extra=fields(error=str(error)))
                await asyncio.sleep(period / 4)

    def _check_workers(self) -> float:
        """Updates `stuck`, and returns the seconds until the oldest job passes the limit."""
        workers, limit = self._pool.workers(), self._stuck_after
        stuck = {w.name: w.current_target for w in workers if w.current_task_seconds >= limit}
        if stuck != self.stuck:
            for worker, target in self.stuck.items() - stuck.items():
                log.warning("worker came back", extra=fields(worker=worker, target=target))
            for worker, target in stuck.items() - self.stuck.items():
                log.error(
                    "worker is stuck", extra=fields(worker=worker, target=target, seconds=limit)
                )
            self.stuck = stuck
            self.changed.set()
            self.changed = asyncio.Event()
        return limit - max(worker.current_task_seconds for worker in workers)
