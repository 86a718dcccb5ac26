"""A stream of frames on the request path, for any transport: one reply to each, in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, TypeVar

from lodserve_kernels.plan import Target
from lodserve_proto import errors
from lodserve_server.calls.exchange import Exchange
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.settings import MIB
from lodserve_server.transports.grpc.call_io import Context, Wire
from lodserve_server.transports.grpc.rpc import Method, byte_stream

# A stream is not read while it holds this much. Dropped frames cost little, so more may be held.
_MOST_FRAMES = 32
_MOST_LATEST_FRAMES = 1024
_MOST_BYTES = 32 * MIB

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
    """A transport's part. `frame` must not raise: a bad request fails later, in its exchange."""

    frame: Callable[[bytes, Context], Frame[_Exchange]]
    failure: Callable[[_Exchange, errors.LodserveError], bytes]


def frame_stream(path: RequestPath, stopping: asyncio.Event, framing: Framing[Any]) -> Method:
    """Once `stopping` is set, a stream answers the frames it has read and ends as UNAVAILABLE."""
    return byte_stream(lambda wire: _Stream(path, framing, wire).serve(stopping))


@dataclass(slots=True)
class _Turn:
    """A place in the order of replies."""

    size: int = 0
    reply: bytes | None = None


class _Stream:
    def __init__(self, path: RequestPath, framing: Framing[Any], wire: Wire) -> None:
        self._path = path
        self._framing = framing
        self._wire = wire
        self._admission = path.admission
        self._turns: deque[_Turn] = deque()
        self._waiting: deque[tuple[Frame[Any], _Turn, float]] = deque()  # With times of arrival.
        self._running: dict[int, asyncio.Task[None]] = {}  # By the id of the turn.
        self._bytes = 0
        self._held = 0  # Those of its bytes that the request path does not count.
        self._news = asyncio.Event()
        self._room = asyncio.Event()

    async def serve(self, stopping: asyncio.Event) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._news.set())
        stop = asyncio.create_task(stopping.wait())
        stop.add_done_callback(lambda _: self._stop_reading(reader))
        try:
            await self._write(reader)
        finally:
            self._wire.abandon_read()
            self._hold(-self._held)
            self._waiting.clear()
            self._turns.clear()
            for task in (reader, stop, *self._running.values()):
                task.cancel()
        if reader.cancelled() or not reader.done():
            raise errors.UnavailableError("the server is stopping")
        reader.result()

    def _stop_reading(self, reader: asyncio.Task[None]) -> None:
        reader.cancel()  # It may stay in its read until the call ends.
        self._news.set()

    async def _read(self) -> None:
        while (message := await self._wire.read()) is not None:
            most = self._accept(self._framing.frame(message, self._wire.context))
            del message  # An idle stream would keep it.
            while self._is_full(most):
                self._room.clear()
                await self._room.wait()
        # A cancellation also ends the reads, and may be told later. This read queues behind it.
        await self._wire.read()

    def _is_full(self, most_turns: int) -> bool:
        if len(self._turns) >= most_turns or self._bytes >= _MOST_BYTES:
            return True
        # Streams go frame by frame rather than take the memory that calls need.
        return bool(self._turns) and self._admission.bytes > self._admission.max_bytes / 4

    def _hold(self, size: int) -> None:
        self._held += size
        self._admission.hold(size)

    async def _write(self, reader: asyncio.Task[None]) -> None:
        turns = self._turns
        while turns or not (reader.done() or reader.cancelling()):
            if turns and turns[0].reply is not None:
                await self._send(turns[0].reply, turns.popleft().size)
            else:
                self._news.clear()
                await self._news.wait()

    async def _send(self, reply: bytes, size: int) -> None:
        await self._wire.write(reply)
        self._bytes -= size
        self._hold(-size)
        self._wire.owes_replies = bool(self._turns)
        self._room.set()

    def _accept(self, frame: Frame[Any]) -> int:
        """Returns how many replies the stream may now owe."""
        if frame.receipt is not None:
            self._turns.appendleft(_Turn(reply=frame.receipt))
            self._news.set()
        if frame.skipped:
            self._count_dropped(frame, frame.skipped)
        if self._waiting and (reply := self._waiting[-1][0].if_dropped) is not None:
            overtaken, turn, _ = self._waiting.pop()
            self._count_dropped(overtaken, 1)
            self._hold(-turn.size)
            self._answer(turn, reply)
        turn = _Turn(len(frame.exchange.message))
        self._bytes += turn.size
        self._hold(turn.size)
        self._turns.append(turn)
        self._wire.owes_replies = True
        self._waiting.append((frame, turn, perf_counter()))
        self._start_waiting()
        return _MOST_FRAMES if frame.if_dropped is None else _MOST_LATEST_FRAMES

    def _start_waiting(self) -> None:
        while self._waiting and self._may_start(self._waiting[0][0]):
            frame, turn, arrived = self._waiting.popleft()
            self._hold(-turn.size)
            self._running[id(turn)] = asyncio.create_task(self._run(frame, turn, arrived))

    def _may_start(self, frame: Frame[Any]) -> bool:
        if not self._running:
            return True
        busy = max(len(self._running), self._admission.in_flight)
        if frame.if_dropped is None:
            # Streams slow down rather than fill the queue, which would refuse everyone's calls.
            # Each open stream may also start one frame whatever the queue holds.
            spare = max(self._path.settings.max_queue - self._wire.traffic.streams, 0)
            return busy < self._path.pool.size + spare // 2
        # Once started, it could no longer be dropped; so it starts only if it need not queue.
        if busy >= self._path.pool.size:
            return False
        target = self._target(frame)
        return not (isinstance(target, Pipeline) and target.latency)

    async def _run(self, frame: Frame[Any], turn: _Turn, arrived: float) -> None:
        exchange, metadata = frame.exchange, self._wire.context.invocation_metadata
        try:
            if frame.timeout is None:
                reply = await self._path.serve(exchange, None, metadata)
            else:
                timeout = frame.timeout - (perf_counter() - arrived)
                async with asyncio.timeout(timeout):
                    reply = await self._path.serve(exchange, timeout, metadata)
        except TimeoutError:
            late = errors.DeadlineExceededError(f"the frame's timeout of {frame.timeout} s passed")
            reply = self._framing.failure(exchange, late)
        except errors.LodserveError as error:
            reply = self._framing.failure(exchange, error)
        finally:
            del self._running[id(turn)]
        self._answer(turn, reply)
        self._start_waiting()

    def _answer(self, turn: _Turn, reply: bytes) -> None:
        self._bytes += len(reply) - turn.size
        self._hold(len(reply))
        turn.reply, turn.size = reply, len(reply)
        self._news.set()

    def _count_dropped(self, frame: Frame[Any], count: int) -> None:
        target, stats = self._target(frame), self._path.stats
        (stats.of(target.signature.name) if target else stats.unknown).dropped_frames += count

    def _target(self, frame: Frame[Any]) -> Target | None:
        try:
            return self._path.catalog.find(frame.exchange.target_name())
        except errors.LodserveError:
            return None
