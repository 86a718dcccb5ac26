"""Delivers signals to the event loop, and keeps those of child processes apart."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Mapping
from types import FrameType


def handle_signals(
    loop: asyncio.AbstractEventLoop, handlers: Mapping[signal.Signals, Callable[[], None]]
) -> None:
    """Runs each signal's handler on the loop. Once the loop has closed, the signal does nothing.

    `loop.add_signal_handler` acts on any byte in the wake-up descriptor. A forked child inherits
    that descriptor, so the loop would take the child's signals for its own.
    """

    def deliver(number: int, _: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(handlers[signal.Signals(number)])

    original = {number: signal.signal(number, deliver) for number in handlers}
    for number in handlers:
        signal.siginterrupt(number, False)  # Native code may not expect EINTR.

    # Signals are blocked during a fork, or the child would lose one that is sent to it at once.
    forking_thread = threading.local()

    def block() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def restore_in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in original.items():
            if signal.getsignal(number) is deliver:  # A child's own handler passes to its children.
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_in_child)
