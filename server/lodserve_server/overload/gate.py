"""The one gate: it decides who gets in, and alone counts the calls and bytes that are inside.

A call is asked about twice. At its headers, `Gate.enter_call` may refuse it unread, or else hands
out a ticket. Once its target and size are known, the ticket's `admit` and `reserve` may refuse it.
"""

import asyncio
import logging
from collections.abc import Awaitable
from time import monotonic
from typing import Self

from lodserve_proto.errors import (
    CancelledError,
    LodserveError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
)
from lodserve_proto.wording import byte_size
from lodserve_server.context import CallContext
from lodserve_server.logs import fields
from lodserve_server.overload.link import Link
from lodserve_server.overload.memory import SHORT_OF_MEMORY, MemoryGauge, Pressure
from lodserve_server.overload.shedding import Shedding
from lodserve_server.overload.slow_clients import Client, HangUp, SlowClientMonitor
from lodserve_server.overload.working_memory import Workers
from lodserve_server.settings import MIB, Settings

log = logging.getLogger(__name__)

# Uploads over loopback grow by tens of megabytes in this time.
_CHECK_SECONDS = 0.02
_LARGE_MESSAGE = 4 * MIB
_SMALL_CALL = MIB
# The queue stays short for this time after memory was, or it would fill the memory again at once.
_SHORT_QUEUE_SECONDS = 2
# The rest of a timeout is for the work itself, the way back, and the error of the estimate.
_SHARE_OF_TIMEOUT_FOR_WAITING = 0.5
# A full queue grows by this share for the callers that have few calls in it.
_SHARE_OF_QUEUE_FOR_LIGHT_CALLERS = 1 / 16
_SECONDS_BETWEEN_REFUSAL_LINES = 10

_SHEDDING = (
    "the server is busy: it has more calls than --max-queue, --max-in-flight-size or their "
    "deadlines allow"
)
# gRPC tells the caller which of these it was, but not the server.
_NO_REQUEST = "no request came: the caller sent none, went away, or passed --max-message-size"


class Gate:
    """Only the event loop uses it. Its public counts are there to be read."""

    def __init__(
        self,
        settings: Settings,
        workers: Workers,
        gauge: MemoryGauge,
        stopping: asyncio.Event,
        hang_up: HangUp,
    ) -> None:
        self.in_flight = 0  # Calls and frames that were admitted and are not yet answered.
        self.streams = 0
        self.bytes = 0  # Requests, outputs, and replies that are not sent yet.
        self.max_bytes = gauge.max_in_flight
        self.clients = SlowClientMonitor(settings, hang_up)
        self.working_memory = gauge.working
        self.working_memory.message_bytes = lambda: self.bytes
        self._settings = settings
        self._workers = workers
        self._gauge = gauge
        self._stopping = stopping
        self._unary_calls = 0  # From their headers to their last byte.
        self._in_flight_by_caller: dict[str, int] = {}
        self._shedding = Shedding()
        self._pressure = Pressure.NONE
        self._timer: asyncio.TimerHandle | None = None
        self._refused_unread = 0
        self._next_refusal_line = 0.0

    def enter_call(self, link: Link) -> "CallTicket":
        return CallTicket(self, link, is_query=False, was_spared=self._screen(link.call))

    def enter_stream(self, link: Link) -> "StreamTicket":
        self._screen(link.call)
        if self.streams >= (most := self._settings.max_streams):
            why = f"the server is busy: it has no room for another stream (--max-streams {most})"
            raise self._logged(OverloadedError(why))
        return StreamTicket(self, link, is_query=False)

    def enter_query(self, link: Link) -> "CallTicket":
        """For a call that needs no worker. Even a busy or stopping server answers it."""
        self._start_timer()
        return CallTicket(self, link, is_query=True)

    def enter_query_stream(self, link: Link) -> "StreamTicket":
        self._start_timer()
        if self._pressure is Pressure.CRITICAL:
            raise OverloadedError(SHORT_OF_MEMORY)
        return StreamTicket(self, link, is_query=True)

    def has_room_for_frame(self, started: int) -> bool:
        """Whether a stream with `started` unanswered frames may start another.

        Streams slow down rather than fill the queue, which would refuse everyone's calls. A place
        is kept for each open stream. Of the rest, streams may fill half, and a further quarter
        goes to those with too few frames started to use their share of the workers.
        """
        workers, spare = self._workers.size, max(self._settings.max_queue - self.streams, 0)
        share = spare // 2 if started > workers else spare * 3 // 4
        return not started or self.in_flight < workers + share

    def has_room_to_read_ahead(self) -> bool:
        """Streams go frame by frame rather than take the memory that calls need."""
        return self.bytes <= self.max_bytes / 4

    async def drained(self) -> None:
        """Returns once every inference call and stream has ended."""
        while self._unary_calls or self.streams:
            await asyncio.sleep(_CHECK_SECONDS)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _screen(self, call: CallContext) -> bool:
        """Refuses a call unread, or returns whether shedding made an exception for it."""
        if self._timer is None:
            self._start_timer()
        if self._stopping.is_set():
            raise self._logged(UnavailableError("the server is stopping"))
        if self._pressure:
            raise self._logged(OverloadedError(SHORT_OF_MEMORY))
        shedding, caller = self._shedding, call.caller
        if not shedding.is_on:
            return False
        if not shedding.refuses(self.in_flight / self._workers.size, call.time_left()):
            return False
        if not (shedding.may_spare() and self._is_light(caller) and self._has_place(caller)):
            raise self._logged(OverloadedError(_SHEDDING))
        return True

    def _is_light(self, caller: str) -> bool:
        """Whether the caller, with one more call, would have at most half as many as the mean."""
        calls = self._in_flight_by_caller
        return 2 * (calls.get(caller, 0) + 1) * len(calls) <= self.in_flight

    def _has_place(self, caller: str) -> bool:
        most = self._settings.max_queue
        beyond = self.in_flight + 1 - self._workers.size - most
        if beyond <= 0:
            return True
        return beyond <= most * _SHARE_OF_QUEUE_FOR_LIGHT_CALLERS and self._is_light(caller)

    def _logged(self, error: LodserveError) -> LodserveError:
        # A log record for each refusal, even a suppressed one, would add much to its cost.
        self._refused_unread += 1
        if (now := monotonic()) >= self._next_refusal_line:
            self._next_refusal_line = now + _SECONDS_BETWEEN_REFUSAL_LINES
            facts = fields(code=error.code, error=str(error), total=self._refused_unread)
            log.warning("refusing calls unread", extra=facts)
        return error

    def _note_large_message(self, size: int) -> None:
        self._gauge.note_large_message(size)
        # Other uploads kept growing while gRPC assembled this message, so check memory now.
        self._check()

    def _start_timer(self) -> None:
        """One timer watches every call, since a timer for each would slow small calls."""
        if self._timer is None:
            # The gauge takes a size to be the one at rest only if two readings agree.
            self._gauge.read(quiet=True, streaming=False)
            self._tick()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._tick_if_needed)
        self._check()

    def _tick_if_needed(self) -> None:
        self._timer = None
        if self._unary_calls or self.streams or self.clients.is_waiting():
            self._tick()

    def _check(self) -> None:
        # Streams do not count against quiet: refusals end unary calls, but a stream may never end.
        quiet = not (self._unary_calls or self.clients.awaiting_request)
        streaming = bool(self.streams or self.clients.awaiting_frame)
        self._pressure = self._gauge.read(quiet=quiet, streaming=streaming)
        if self._pressure:
            self._shedding.start(_SHORT_QUEUE_SECONDS)
        crowded = bool(self._pressure) or self.bytes > self.max_bytes / 2
        self.clients.check(self._pressure, crowded=crowded)


class Ticket:
    """What one call or frame holds of the server: a place in the queue, and bytes."""

    __slots__ = ("_gate", "_has_place", "_missed_timeout", "_size", "call")

    def __init__(self, gate: Gate, call: CallContext) -> None:
        self.call = call
        self._gate = gate
        self._size = 0
        self._has_place = False
        self._missed_timeout: float | None = None

    def admit(self, wait_seconds: float) -> None:
        """Takes a place in the queue, for a call that can expect to wait so long in it."""
        gate, caller = self._gate, self.call.caller
        if gate.in_flight >= gate._settings.max_queue and not gate._has_place(caller):
            raise OverloadedError(
                f"the server is busy: its queue is full (--max-queue {gate._settings.max_queue})"
            )
        # In a queue longer than the timeouts, every call would start just in time to be cancelled.
        left = self.call.time_left() if wait_seconds else None
        if left is not None and wait_seconds > left * _SHARE_OF_TIMEOUT_FOR_WAITING:
            self._missed_timeout = left
            raise OverloadedError(
                f"the server is busy: this call would wait about {wait_seconds:.2g} s "
                f"of the {left:.2g} s that it has left"
            )
        gate._in_flight_by_caller[caller] = gate._in_flight_by_caller.get(caller, 0) + 1
        gate.in_flight += 1
        self._has_place = True

    def reserve(self, size: int) -> None:
        """Holds `size` bytes in place of those held so far, if they fit."""
        gate = self._gate
        others = gate.bytes - self._size
        if others + size > gate.max_bytes:
            limit = f"--max-in-flight-size is {byte_size(gate.max_bytes)}"
            if size > gate.max_bytes:
                raise TooLargeError(f"inputs and outputs take {byte_size(size)}, but {limit}")
            raise OverloadedError(
                f"the server is busy: other calls hold {byte_size(others)}, "
                f"this one needs {byte_size(size)}, and {limit}"
            )
        # A stream holds few frames when memory is short, and a camera must not lose them.
        is_large = size > _SMALL_CALL and not self.call.stream
        if is_large and others + size > gate.working_memory.room_for_messages():
            raise OverloadedError(
                f"the server is busy: this call needs {byte_size(size)}, but a large call or a "
                "pipeline's load has reserved the memory"
            )
        gate.bytes, self._size = others + size, size

    def claim(self, size: int) -> None:
        """Holds `size` more bytes, if they fit."""
        self.reserve(self._size + size)

    def add(self, size: int) -> None:
        """Holds `size` more bytes that are past refusing."""
        self._gate.bytes += size
        self._size += size

    def hold(self, size: int) -> None:
        """Gives up the place, and holds only `size` bytes that are past refusing, as of a reply."""
        gate = self._gate
        gate.bytes += size - self._size
        self._size = size
        if self._has_place:
            self._has_place = False
            gate.in_flight -= 1
            if others := gate._in_flight_by_caller.pop(self.call.caller) - 1:
                gate._in_flight_by_caller[self.call.caller] = others


class CallTicket(Ticket):
    """A unary call's ticket. It frees itself when its `with` block ends, or its reply has left."""

    __slots__ = ("_is_replying", "_request_size", "_was_spared", "is_query", "link")

    owes_replies = False

    def __init__(self, gate: Gate, link: Link, *, is_query: bool, was_spared: bool = False) -> None:
        Ticket.__init__(self, gate, link.call)
        self.link = link
        self.is_query = is_query
        self._was_spared = was_spared
        self._is_replying = False
        self._request_size = 0
        if not is_query:
            gate._unary_calls += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OverloadedError) and not self.is_query:
            self._gate._shedding.note_refused(self._request_size, self._missed_timeout)
        if not self._is_replying:
            self._close(None)

    async def receive(self) -> bytes:
        gate = self._gate
        gate.clients.awaiting_request[self] = monotonic()
        request = await self.link.read()
        del gate.clients.awaiting_request[self]
        if request is None:
            raise CancelledError(_NO_REQUEST)
        self._request_size = len(request)
        if self._was_spared:
            gate._shedding.note_spared(len(request))
        if len(request) > _LARGE_MESSAGE:
            gate._note_large_message(len(request))
        return request

    def reply_with(self, reply: bytes) -> bytes:
        """Holds the reply's bytes until the transport has sent them."""
        self.hold(len(reply))
        self.link.after_reply(self._close)
        self._is_replying = True
        self._gate.clients.sending[self] = monotonic()
        return reply

    def _close(self, _: object) -> None:
        self.hold(0)
        self._gate.clients.forget(self)
        if not self.is_query:
            self._gate._unary_calls -= 1


class StreamTicket:
    """A stream's ticket. It frees itself, and its frames' tickets, when its `with` block ends."""

    def __init__(self, gate: Gate, link: Link, *, is_query: bool) -> None:
        self.link = link
        self.is_query = is_query
        self._gate = gate
        self._frames: set[Ticket] = set()
        if not is_query:
            gate.streams += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._frames:
            self._frames.pop().hold(0)
        # A read may outlive the stream's handler, and the monitor must then leave the link alone.
        self._gate.clients.forget(self)
        if not self.is_query:
            self._gate.streams -= 1

    @property
    def owes_replies(self) -> bool:
        return bool(self._frames)

    def for_frame(self, call: CallContext, size: int) -> Ticket:
        """A ticket for a frame of `size` bytes that has been read. Sending its reply frees it."""
        ticket = Ticket(self._gate, call)
        self._frames.add(ticket)
        ticket.hold(size)
        return ticket

    async def receive_request(self) -> bytes:
        """For a stream of replies to one request."""
        if (request := await self._receive(self._gate.clients.awaiting_request)) is None:
            raise CancelledError(_NO_REQUEST)
        return request

    def receive(self) -> Awaitable[bytes | None]:
        """The next message, or None once the client has sent everything."""
        return self._receive(self._gate.clients.awaiting_frame)

    async def send(self, message: bytes, frame: Ticket | None = None) -> None:
        clients = self._gate.clients
        clients.sending[self] = monotonic()
        await self.link.write(message)
        del clients.sending[self]
        if self in clients.awaiting_frame:
            clients.awaiting_frame[self] = monotonic()  # The stream is idle only from now on.
        if frame:
            self._frames.remove(frame)
            frame.hold(0)

    async def _receive(self, waiting: dict[Client, float]) -> bytes | None:
        waiting[self] = monotonic()
        try:
            message = await self.link.read()
        finally:
            waiting.pop(self, None)
        if message and len(message) > _LARGE_MESSAGE:
            self._gate._note_large_message(len(message))
        return message
