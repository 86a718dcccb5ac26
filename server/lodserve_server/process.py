"""The server as a process: its event loop, its signals and its exit."""

import asyncio
import logging
import os
import signal
import threading

import uvloop

from lodserve_server.machine.allocator import keep_large_blocks
from lodserve_server.server import serving
from lodserve_server.settings import Settings

log = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 1.5


def run_server(settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT."""
    keep_large_blocks()
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _begin_stop, stopping, settings.grace)
    async with serving(settings, stopping):
        await stopping.wait()


def _begin_stop(stopping: asyncio.Event, grace: float) -> None:
    """Nothing can interrupt a Python step or a model's loading, so a timer bounds the stop."""

    def give_up() -> None:
        log.error("exiting while a pipeline is still at work")
        os._exit(0)

    stopping.set()
    timer = threading.Timer(min(grace + _CLEAN_UP_SECONDS, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
