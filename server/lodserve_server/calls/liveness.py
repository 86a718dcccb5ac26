"""Whether the server needs a restart: nothing else can stop a job that never ends."""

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
    def __init__(self, pool: Pool, stuck_after: float) -> None:
        self._pool = pool
        self._stuck_after = stuck_after
        self.stuck: dict[str, str] = {}  # Each stuck worker's target.
        self.changed = asyncio.Event()  # Replaced once it is set.

    async def watch(self) -> None:
        """Sleeps until a worker could first be stuck."""
        while self._stuck_after:
            pause = _RECHECK_SECONDS
            with suppress(MemoryError):
                pause = max(pause, self._look())
            await asyncio.sleep(pause)

    async def feed_systemd(self) -> None:
        """With WatchdogSec=, systemd restarts a service that stops sending these."""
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

    def _look(self) -> float:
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
