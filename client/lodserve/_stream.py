"""A Ledger driven by threads, for Client."""

import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from lodserve._frames import ENDED_EARLY, FrameResult, Inputs, Ledger
from lodserve_proto.errors import UnavailableError

# A caller who leaves the loop may release the camera next, so a read of it should be over by then.
# But a source may also block for good.
_LAST_READ_SECONDS = 1.0


class Stream:
    def __init__(self, ledger: Ledger, frames: Iterator[Inputs]) -> None:
        self._ledger = ledger
        self._frames = frames
        self._changed = threading.Condition()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._reading = threading.Lock()
        self._over = False

    def results(self, method: Any) -> Generator[FrameResult, None, None]:
        ledger = self._ledger
        # gRPC's own thread reads the source, unless that must go on while a send is blocked.
        call = method(iter(self._outbox.get, None) if ledger.latest else self._messages())
        try:
            call.add_done_callback(self._end)
            if ledger.latest:
                threading.Thread(target=self._pump, name="lodserve-frames", daemon=True).start()
            while (result := self._next(call)) is not None:
                yield result
            with suppress(grpc.RpcError):
                next(call, None)  # Lets the server end the stream as OK.
            if ledger.source_error:
                raise ledger.source_error
        finally:
            self._end()
            call.cancel()
            if self._reading.acquire(timeout=_LAST_READ_SECONDS):
                self._reading.release()

    def _next(self, call: Any) -> FrameResult | None:
        ledger, reply = self._ledger, None
        while True:
            with self._changed:
                if reply is not None and (message := ledger.receive(reply)):
                    self._post(message)
                while ledger.is_idle() and not self._over:
                    self._changed.wait()
                if (result := ledger.take()) is not None or ledger.is_settled():
                    self._changed.notify_all()
                    return result
            if (reply := next(call, None)) is None:
                raise UnavailableError(ENDED_EARLY)

    def _messages(self) -> Iterator[bytes]:
        while self._wait_for_room():
            if message := self._read():
                yield message

    def _pump(self) -> None:
        while self._wait_for_room():
            self._read()

    def _wait_for_room(self) -> bool:
        """False if there is nothing more to read."""
        with self._changed:
            self._changed.wait_for(lambda: self._over or self._ledger.has_room())
            return not (self._over or self._ledger.source_ended)

    def _read(self) -> bytes | None:
        """Takes one frame. Returns its message, unless the outbox is in use."""
        ledger = self._ledger
        try:
            with self._reading:
                if self._over:
                    return None
                inputs = next(self._frames)
            with self._changed:
                self._changed.notify_all()
                message = ledger.offer(inputs)
                if not (message and ledger.latest):
                    return message
                self._post(message)
        except BaseException as error:
            with self._changed:
                ledger.end_source(None if isinstance(error, StopIteration) else error)
                self._post(None)
                self._changed.notify_all()
        return None

    def _post(self, message: bytes | None) -> None:
        if message:
            self._outbox.put(message)
        if self._ledger.all_sent():
            self._outbox.put(None)

    def _end(self, _: object = None) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()
        self._outbox.put(None)
