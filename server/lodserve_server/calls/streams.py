"""A stream of frames on the request path, for any transport: one reply to each, in order."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from lodserve_proto import errors
from lodserve_proto.constants import (
    STREAM_WINDOW_BYTES,
    STREAM_WINDOW_FRAMES,
    STREAM_WINDOW_LATEST_FRAMES,
)
from lodserve_server.calls.exchange import Exchange
from lodserve_server.calls.request_path import Request, RequestPath, abandonment, resolve
from lodserve_server.context import CallContext
from lodserve_server.overload.gate import Gate, StreamTicket, Ticket
from lodserve_server.overload.link import Link

_Exchange = TypeVar("_Exchange", bound=Exchange)


@dataclass(slots=True)
class Frame(Generic[_Exchange]):
    exchange: _Exchange
    timeout: float | None = None
    if_dropped: bytes | None = None  # Its reply if a newer frame overtakes it. None forbids that.
    receipt: bytes | None = None  # Sent on arrival, ahead of every reply that is still due.
    skipped: int = 0  # Frames that the sender dropped in its favour.


@dataclass(frozen=True, slots=True)
class Framing(Generic[_Exchange]):
    """A transport's part: how to read a frame from a message and its peer, and write a failure.

    `frame` must not raise. A bad request fails later, in its exchange.
    """

    frame: Callable[[bytes, str], Frame[_Exchange]]
    failure: Callable[[_Exchange, errors.LodserveError], bytes]


class Streams:
    def __init__(self, path: RequestPath, gate: Gate, stopping: asyncio.Event) -> None:
        self._path = path
        self._gate = gate
        self._stopping = stopping
        self._numbers = itertools.count(1)

    async def serve(self, framing: Framing[Any], link: Link) -> None:
        """When the server stops, a stream answers the frames that it has read, and then fails."""
        with self._gate.enter_stream(link) as ticket:
            stream = _Stream(self._path, self._gate, framing, ticket, next(self._numbers))
            await stream.serve(self._stopping)


@dataclass(slots=True, eq=False)
class _PendingReply:
    """A frame's place in the order of replies."""

    frame: Frame[Any] | None  # None once it is answered.
    ticket: Ticket
    size: int
    request: Request | None = None  # While it is on the request path.
    timer: asyncio.TimerHandle | None = None
    reply: bytes | None = None


class _Stream:
    """One task reads frames and starts them, and the handler's own task writes the replies."""

    def __init__(
        self,
        path: RequestPath,
        gate: Gate,
        framing: Framing[Any],
        ticket: StreamTicket,
        number: int,
    ) -> None:
        self._path = path
        self._gate = gate
        self._framing = framing
        self._ticket = ticket
        self._number = number
        self._receipts: deque[bytes] = deque()
        self._pending: deque[_PendingReply] = deque()
        self._unstarted: deque[_PendingReply] = deque()
        self._started = 0
        self._window_bytes = 0
        self._loop = asyncio.get_running_loop()
        # The writer waits for news and the reader for room. Each makes a new future to wait again.
        self._news: asyncio.Future[None] = self._loop.create_future()
        self._room: asyncio.Future[None] = self._loop.create_future()

    async def serve(self, stopping: asyncio.Event) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: resolve(self._news))
        stop = asyncio.create_task(stopping.wait())
        stop.add_done_callback(lambda _: self._stop_reading(reader))
        try:
            await self._write(reader)
        finally:
            reader.cancel()
            stop.cancel()
            self._abandon_frames()
            self._path.sessions.end_stream(self._number)
        if reader.cancelled() or not reader.done():
            raise errors.UnavailableError("the server is stopping")
        reader.result()

    def _stop_reading(self, reader: asyncio.Task[None]) -> None:
        reader.cancel()  # The reader may stay in its read until the call ends.
        resolve(self._news)

    async def _read(self) -> None:
        peer = self._ticket.link.peer
        while (message := await self._ticket.receive()) is not None:
            window = self._accept(self._framing.frame(message, peer))
            del message  # An idle stream would keep it.
            while self._is_full(window):
                self._room = self._loop.create_future()
                await self._room
        # gRPC also ends the reads of a cancelled stream, and may cancel the handler only later.
        # One more read returns after that news, so the stream does not end as OK.
        await self._ticket.receive()

    def _is_full(self, window: int) -> bool:
        owed = len(self._pending) + len(self._receipts)
        if owed >= window or self._window_bytes >= STREAM_WINDOW_BYTES:
            return True
        return bool(owed) and not self._gate.has_room_to_read_ahead()

    async def _write(self, reader: asyncio.Task[None]) -> None:
        pending = self._pending
        while pending or self._receipts or not (reader.done() or reader.cancelling()):
            if self._receipts:
                await self._ticket.send(self._receipts.popleft())
            elif pending and pending[0].reply is not None:
                size = len(pending[0].reply)
                await self._ticket.send(pending[0].reply, pending.popleft().ticket)
                self._window_bytes -= size
            else:
                self._news = self._loop.create_future()
                await self._news
                continue
            resolve(self._room)

    def _accept(self, frame: Frame[Any]) -> int:
        """Returns how many replies the stream may now owe."""
        if frame.receipt is not None:
            self._receipts.append(frame.receipt)
            resolve(self._news)
        if frame.skipped:
            self._path.count_dropped(frame.exchange, frame.skipped)
        size = len(frame.exchange.message)
        call = self._ticket.link.call.for_frame(self._number, frame.timeout)
        call.skipped = frame.skipped
        if self._pending:
            self._drop_if_waiting(self._pending[-1], call)
        newest = _PendingReply(frame, self._ticket.for_frame(call, size), size)
        self._window_bytes += size
        self._pending.append(newest)
        self._unstarted.append(newest)
        self._start_frames()
        return STREAM_WINDOW_FRAMES if frame.if_dropped is None else STREAM_WINDOW_LATEST_FRAMES

    def _drop_if_waiting(self, pending: _PendingReply, newer: CallContext) -> None:
        frame = pending.frame
        if frame is None or frame.if_dropped is None:
            return
        if pending.request is None:
            self._unstarted.remove(pending)
            newer.skipped += 1 + pending.ticket.call.skipped
        elif not self._path.withdraw(pending.request):
            return
        self._path.count_dropped(frame.exchange, 1)
        self._answer(pending, frame.if_dropped)

    def _start_frames(self) -> None:
        while self._unstarted and self._gate.has_room_for_frame(self._started):
            pending = self._unstarted.popleft()
            assert pending.frame
            on_done = partial(self._finish, pending)
            try:
                pending.request = self._path.start(pending.frame.exchange, pending.ticket, on_done)
            except errors.LodserveError as error:
                self._fail(pending, error)
                continue
            self._started += 1
            if (left := pending.ticket.call.time_left()) is not None:
                pending.timer = self._loop.call_later(left, self._expire, pending)

    def _finish(self, pending: _PendingReply) -> None:
        assert pending.request
        try:
            self._answer(pending, self._path.finish(pending.request))
        except errors.LodserveError as error:
            self._fail(pending, error)
        if self._unstarted:
            self._loop.call_soon(self._start_frames)

    def _expire(self, pending: _PendingReply) -> None:
        assert pending.request
        error = errors.DeadlineExceededError("the deadline passed")
        self._path.abandon(pending.request, error)
        self._fail(pending, error)
        self._start_frames()

    def _fail(self, pending: _PendingReply, error: errors.LodserveError) -> None:
        frame = pending.frame
        assert frame
        if isinstance(error, errors.DeadlineExceededError):
            error = errors.DeadlineExceededError(f"the frame's timeout of {frame.timeout} s passed")
        self._answer(pending, self._framing.failure(frame.exchange, error))

    def _answer(self, pending: _PendingReply, reply: bytes) -> None:
        if pending.request:
            self._started -= 1
        if pending.timer:
            pending.timer.cancel()
        pending.frame = pending.request = pending.timer = None
        pending.reply = reply
        pending.ticket.hold(len(reply))
        self._window_bytes += len(reply) - pending.size
        resolve(self._news)

    def _abandon_frames(self) -> None:
        self._unstarted.clear()
        # The newest go first, or cancelling a frame would start the next.
        while self._pending:
            pending = self._pending.pop()
            if pending.request:
                self._path.abandon(pending.request, abandonment(pending.ticket.call))
                self._answer(pending, b"")
