"""Leaves a traceback in the log when the process ends without unwinding."""

import faulthandler
import logging
import os
import signal
import stat
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from lodserve_server.logs import fields
from lodserve_server.output import drain

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.4
_exit = os._exit


def report_crashes() -> None:
    """Covers fatal signals such as SIGSEGV and SIGABRT, and os._exit, which has no hook."""
    if sys.__stderr__:
        descriptor = _without_blocking(sys.__stderr__.fileno())
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(signal.SIGQUIT, descriptor, all_threads=True, chain=True)
    server_pid = os.getpid()

    def logged_exit(status: int) -> NoReturn:
        if os.getpid() == server_pid:  # For a forked child, this is the normal way to end.
            stack = "".join(traceback.format_stack(sys._getframe(1)))
            log.error("os._exit was called", extra=fields(status=status, traceback=stack))
            exit_now(status)
        _exit(status)

    os._exit = logged_exit


def exit_now(status: int) -> NoReturn:
    """Gives the log a moment to be written, and waits for no other thread."""
    try:
        drain(_DRAIN_SECONDS)
    finally:
        _exit(status)


def _without_blocking(descriptor: int) -> int:
    """A crash report would wait for ever on a full pipe, and keep the broken process alive.

    Opening the pipe again gives a descriptor whose flags no other process shares.
    """
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        with suppress(OSError):
            return os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY | os.O_NONBLOCK)
    return descriptor
