"""The I/O of Client.stream."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from lodserve._frames import ENDED_EARLY, FrameResult, Inputs, StreamState
from lodserve_proto.errors import UnavailableError

# A caller who leaves the loop may release the camera next, so the stream first waits for a read of
# the source to end. The wait has this limit, because a source may block for ever.
_LAST_READ_SECONDS = 1.0


class Stream:
    """Runs one stream: another thread reads the source, and the caller's thread receives."""

    def __init__(
        self,
        state: StreamState,
        frames: Iterator[Inputs],
        find_image_slots: Callable[[], list[str]],
    ) -> None:
        self._find_image_slots = find_image_slots
        self._state = state
        self._frames = frames
        self._changed = threading.Condition()
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._source_lock = threading.Lock()
        self._ended = False

    def results(self, method: Any) -> Generator[FrameResult, None, None]:
        state = self._state
        # gRPC's sending thread reads the source. With `latest` a thread of ours does, because
        # reading must go on while a send is blocked.
        call = method(iter(self._outgoing.get, None) if state.latest else self._messages())
        try:
            call.add_done_callback(self._end)
            if state.latest:
                threading.Thread(
                    target=self._read_source, name="lodserve-frames", daemon=True
                ).start()
            while (result := self._next_result(call)) is not None:
                yield result
            with suppress(grpc.RpcError):
                next(call, None)  # This read lets the server end the stream as OK.
            if state.source_error:
                raise state.source_error
        finally:
            self._end()
            call.cancel()
            if self._source_lock.acquire(timeout=_LAST_READ_SECONDS):
                self._source_lock.release()

    def _next_result(self, call: Any) -> FrameResult | None:
        state, reply = self._state, None
        while True:
            with self._changed:
                if reply is not None and (message := state.receive(reply)):
                    self._queue(message)
                while state.waits_for_source() and not self._ended:
                    self._changed.wait()
                if (result := state.take()) is not None or state.is_finished():
                    self._changed.notify_all()
                    return result
            if (reply := next(call, None)) is None:
                raise UnavailableError(ENDED_EARLY)

    def _messages(self) -> Iterator[bytes]:
        while self._wait_for_room():
            if message := self._read_frame():
                yield message

    def _read_source(self) -> None:
        while self._wait_for_room():
            self._read_frame()

    def _wait_for_room(self) -> bool:
        """Waits until the window has room. Returns False if there is nothing more to read."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._state.has_room())
            return not (self._ended or self._state.source_ended)

    def _read_frame(self) -> bytes | None:
        """Reads one frame and returns its message. With `latest`, queues the message instead."""
        state = self._state
        try:
            with self._source_lock:
                if self._ended:
                    return None
                inputs = next(self._frames)
            if state.needs_image_slots(inputs):
                state.image_slots = self._find_image_slots()
            with self._changed:
                self._changed.notify_all()
                message = state.offer(inputs)
                if not (message and state.latest):
                    return message
                self._queue(message)
        except BaseException as error:
            with self._changed:
                state.end_source(None if isinstance(error, StopIteration) else error)
                self._queue(None)
                self._changed.notify_all()
        return None

    def _queue(self, message: bytes | None) -> None:
        """Queues `message` for sending, and the end of the requests once all are queued."""
        if message:
            self._outgoing.put(message)
        if self._state.all_sent():
            self._outgoing.put(None)

    def _end(self, _: object = None) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        self._outgoing.put(None)
