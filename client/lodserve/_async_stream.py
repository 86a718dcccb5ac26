"""The I/O of AsyncClient.stream."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
)
from contextlib import suppress
from typing import Any

import grpc

from lodserve._frames import ENDED_EARLY, FrameResult, Inputs, StreamState
from lodserve._grpc_internals import StatusRecorder
from lodserve_proto.errors import UnavailableError


class AsyncStream:
    """Runs one stream: one task reads the source, another sends, and the caller's receives."""

    def __init__(
        self,
        state: StreamState,
        frames: Iterable[Inputs] | AsyncIterable[Inputs],
        find_image_slots: Callable[[], Awaitable[list[str]]],
    ) -> None:
        self._find_image_slots = find_image_slots
        self._state = state
        self._frames = aiter(frames) if isinstance(frames, AsyncIterable) else _as_async(frames)
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._changed = asyncio.Event()
        self._result_taken = asyncio.Event()

    async def results(self, method: Any) -> AsyncGenerator[FrameResult, None]:
        call = method()
        status = StatusRecorder(call)
        call.add_done_callback(lambda _: self._changed.set())
        tasks = [asyncio.create_task(self._read_source()), asyncio.create_task(self._send(call))]
        try:
            while (result := await self._next_result(call)) is not None:
                yield result
            with suppress(grpc.RpcError):
                await call.read()  # This read lets the server end the stream as OK.
        except grpc.RpcError as error:
            raise await status.real_error(error) from None
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._state.source_error:
            raise self._state.source_error

    async def _next_result(self, call: Any) -> FrameResult | None:
        state = self._state
        while True:
            while state.waits_for_source() and not call.done():
                self._changed.clear()
                await self._changed.wait()
            if (result := state.take()) is not None or state.is_finished():
                self._result_taken.set()
                return result
            if not isinstance(reply := await call.read(), bytes):
                raise UnavailableError(ENDED_EARLY)
            if message := state.receive(reply):
                self._queue(message)

    async def _read_source(self) -> None:
        state = self._state
        try:
            async for inputs in self._frames:
                if state.needs_image_slots(inputs):
                    state.image_slots = await self._find_image_slots()
                self._queue(state.offer(inputs))
                if state.latest:
                    await asyncio.sleep(0)  # A source that never waits would block the loop.
                while not state.has_room():
                    self._result_taken.clear()
                    await self._result_taken.wait()
        except BaseException as error:  # The source may also raise CancelledError.
            state.end_source(error)
        else:
            state.end_source(None)
        self._queue(None)

    def _queue(self, message: bytes | None) -> None:
        """Queues `message` for sending, and the end of the requests once all are queued."""
        if message:
            self._outgoing.put_nowait(message)
        if self._state.all_sent():
            self._outgoing.put_nowait(None)
        self._changed.set()

    async def _send(self, call: Any) -> None:
        # A write fails only if the stream has ended, and the next read then raises the cause.
        with suppress(grpc.RpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
            while message := await self._outgoing.get():
                await call.write(message)
            await call.done_writing()


async def _as_async(frames: Iterable[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in frames:
        yield inputs
