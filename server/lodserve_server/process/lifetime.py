"""Runs the server on an event loop, from its start to a bounded stop."""

import asyncio
import logging
import os
import signal
import threading
from contextlib import suppress
from functools import partial

import uvloop

from lodserve_server.logs import fields
from lodserve_server.machine.allocator import keep_large_blocks
from lodserve_server.process.crashes import exit_now, report_crashes
from lodserve_server.process.signals import handle_signals
from lodserve_server.server import serving
from lodserve_server.settings import Settings

log = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 1.5
# These kill by default, but a log rotator or a library's timer that sends one means no harm.
_IGNORED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


def run_server(settings: Settings) -> None:
    """Serves until SIGTERM, SIGINT or SIGHUP."""
    keep_large_blocks()
    report_crashes()
    os.register_at_fork(after_in_child=_adopt_main_thread)
    lifetime = _Lifetime(settings)
    handlers = dict.fromkeys(_stop_signals(), lifetime.stop)
    handlers |= {number: partial(_log_ignored, number) for number in _IGNORED_SIGNALS}
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        handle_signals(runner.get_loop(), handlers)
        runner.run(lifetime.serve())


class _Lifetime:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = asyncio.Event()
        self._starting: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        if self._stopping.is_set():
            return
        self._starting = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            async with serving(self._settings, self._stopping):
                self._starting = None
                await self._stopping.wait()

    def stop(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        grace = self._settings.grace
        if self._starting:
            log.info("stopping during start-up")
            self._starting.cancel()
            grace = 0  # No call has been accepted.
        # Nothing can interrupt a Python step or a model's loading, so a timer bounds the stop.
        timer = threading.Timer(min(grace + _CLEAN_UP_SECONDS, threading.TIMEOUT_MAX), _give_up)
        timer.daemon = True
        timer.start()


def _stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]


def _log_ignored(number: signal.Signals) -> None:
    log.warning("signal ignored", extra=fields(signal=number.name))


def _adopt_main_thread() -> None:
    """Python 3.11.7 cannot shut down a child that a native thread, such as a worker, has forked.

    The thread stays a "dummy" there, so a multiprocessing child would always exit with status 1.
    """
    internals = vars(threading)
    if isinstance(threading.main_thread(), internals["_DummyThread"]):
        internals["_main_thread"] = internals["_MainThread"]()


def _give_up() -> None:
    log.error("exiting while a pipeline is still at work")
    exit_now(0)
