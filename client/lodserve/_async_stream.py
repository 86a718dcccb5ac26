"""A Ledger driven by tasks, for AsyncClient."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

import grpc

from lodserve._frames import ENDED_EARLY, FrameResult, Inputs, Ledger
from lodserve._true_status import TrueStatus
from lodserve_proto.errors import UnavailableError


class AsyncStream:
    def __init__(self, ledger: Ledger, frames: Iterable[Inputs] | AsyncIterable[Inputs]) -> None:
        self._ledger = ledger
        self._frames = aiter(frames) if isinstance(frames, AsyncIterable) else _each(frames)
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._news = asyncio.Event()
        self._room = asyncio.Event()

    async def results(self, method: Any) -> AsyncGenerator[FrameResult, None]:
        call = method()
        status = TrueStatus(call)
        call.add_done_callback(lambda _: self._news.set())
        tasks = [asyncio.create_task(self._pump()), asyncio.create_task(self._send(call))]
        try:
            while (result := await self._next(call)) is not None:
                yield result
            with suppress(grpc.RpcError):
                await call.read()  # Lets the server end the stream as OK.
        except grpc.RpcError as error:
            raise await status.behind(error) from None
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._ledger.source_error:
            raise self._ledger.source_error

    async def _next(self, call: Any) -> FrameResult | None:
        ledger = self._ledger
        while True:
            while ledger.is_idle() and not call.done():
                self._news.clear()
                await self._news.wait()
            if (result := ledger.take()) is not None or ledger.is_settled():
                self._room.set()
                return result
            if not isinstance(reply := await call.read(), bytes):
                raise UnavailableError(ENDED_EARLY)
            if message := ledger.receive(reply):
                self._post(message)

    async def _pump(self) -> None:
        ledger = self._ledger
        try:
            async for inputs in self._frames:
                self._post(ledger.offer(inputs))
                if ledger.latest:
                    await asyncio.sleep(0)  # A source that never waits would hold the loop.
                while not ledger.has_room():
                    self._room.clear()
                    await self._room.wait()
        except BaseException as error:  # Even a cancellation, which the source may have met.
            ledger.end_source(error)
        else:
            ledger.end_source(None)
        self._post(None)

    def _post(self, message: bytes | None) -> None:
        if message:
            self._outbox.put_nowait(message)
        if self._ledger.all_sent():
            self._outbox.put_nowait(None)
        self._news.set()

    async def _send(self, call: Any) -> None:
        # If the stream is over, reading tells why.
        with suppress(grpc.RpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
            while message := await self._outbox.get():
                await call.write(message)
            await call.done_writing()


async def _each(frames: Iterable[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in frames:
        yield inputs
