"""Standard output and standard error that a stalled reader cannot block.

Threads do the writing. O_NONBLOCK is no alternative, because it would also change the descriptor
for the shell and for every other process that shares it.
"""

import atexit
import io
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

BACKLOG_BYTES = 512 << 10
_HAND_OVER_SECONDS = 0.005
_EXIT_SECONDS = 1.0

_writers: list["_Writer"] = []


def write_in_background(on_dropped: Callable[[int], None]) -> None:
    """Replaces sys.stdout and sys.stderr for the rest of the process's life.

    When a stream flows again, `on_dropped` gets the number of lines that it lost.
    """
    by_file: dict[tuple[int, int], _Writer] = {}
    for name in ("stderr", "stdout"):
        if (stream := getattr(sys, name)) is None:  # The process was started without it.
            continue
        descriptor = stream.fileno()
        # Two streams that lead to one file share a writer, which keeps their lines in order.
        status = os.fstat(descriptor)
        if (file := (status.st_dev, status.st_ino)) not in by_file:
            by_file[file] = _Writer(descriptor, on_dropped)
        raw = _RawStream(descriptor, by_file[file])
        text = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)
        setattr(sys, name, text)
    _writers.extend(by_file.values())
    atexit.register(drain, _EXIT_SECONDS)


def dropped_lines() -> int:
    return sum(writer.dropped for writer in _writers)


def drain(seconds: float) -> None:
    """Waits up to `seconds` for all output to be written."""
    deadline = time.monotonic() + seconds
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(ValueError):  # A step may have closed the stream.
            stream.flush()
    for writer in _writers:
        writer.wait_until_idle(deadline - time.monotonic())


class _Writer:
    """Writes to one file on its own thread, and drops what does not fit in its backlog."""

    def __init__(self, descriptor: int, on_dropped: Callable[[int], None]) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._on_dropped = on_dropped
        self._pid = os.getpid()
        self._backlog = bytearray()
        self._idle = True
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="lodserve-output", daemon=True).start()

    def write(self, data: bytes) -> None:
        if os.getpid() != self._pid:  # A forked child has no writer thread.
            _write_all(self._descriptor, data)
            return
        if not data or sys.is_finalizing():  # Python has stopped the thread by then.
            return
        with self._changed:
            if self._backlog and len(self._backlog) + len(data) > BACKLOG_BYTES:
                self.dropped += data.count(b"\n")
                return
            self._backlog += data
            was_idle, self._idle = self._idle, False
            self._changed.notify_all()
        # While the reader keeps up, a brief wait gets the line out before a crash can lose it.
        if was_idle:
            self.wait_until_idle(_HAND_OVER_SECONDS)

    def wait_until_idle(self, seconds: float) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._changed.wait_for(lambda: self._idle, seconds)

    def _run(self) -> None:
        reported = 0
        while True:
            with suppress(MemoryError):  # The log must outlive a shortage of memory.
                if self._write_backlog() and (lost := self.dropped - reported):
                    reported += lost
                    self._on_dropped(lost)

    def _write_backlog(self) -> bool:
        """Waits for a backlog and writes it. Returns whether the file took all of it."""
        with self._changed:
            self._idle = not self._backlog
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._backlog)
            data, self._backlog = self._backlog, bytearray()
        written = _write_all(self._descriptor, data)
        with self._changed:
            self.dropped += data.count(b"\n", written)
        return written == len(data)


def _write_all(descriptor: int, data: bytes | bytearray) -> int:
    """Returns the bytes written, which fall short if a pipe is closed or a disk is full."""
    written = 0
    with suppress(OSError):
        while written < len(data):
            try:
                written += os.write(descriptor, memoryview(data)[written:])
            except BlockingIOError:  # Another process made the descriptor non-blocking.
                select.select([], [descriptor], [])
    return written


class _RawStream(io.RawIOBase):
    def __init__(self, descriptor: int, writer: _Writer) -> None:
        self.name = descriptor
        self._writer = writer

    def write(self, data: Any) -> int:
        self._writer.write(chunk := bytes(data))
        return len(chunk)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.name

    def isatty(self) -> bool:
        return os.isatty(self.name)
