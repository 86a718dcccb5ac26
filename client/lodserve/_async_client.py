"""The asyncio client."""

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Self

import grpc
from numpy.typing import DTypeLike

from lodserve._affinity import Route
from lodserve._async_stream import AsyncStream
from lodserve._base import HEALTH_REQUEST, SERVING, BaseClient, Default, session_headers
from lodserve._frames import FrameResult, Inputs, StreamState, checked_frames
from lodserve._grpc_internals import is_not_serving
from lodserve._headers import Headers, tracing_headers
from lodserve._messages import Result, decode_reply, encode_request
from lodserve._retries import Retries
from lodserve_proto.codec import image_slots
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import CancelledError, LodserveError, UnavailableError
from lodserve_proto.image_objects import has_image_objects
from lodserve_proto.tensor import Input
from lodserve_proto.v1 import inference_pb2, target_pb2


class AsyncClient(BaseClient):
    """A Client for asyncio. Create it on the event loop that will use it.

        async with AsyncClient("localhost:8001") as client:
            out = await client.run("softmax", {"X": [[1.0, 2.0, 3.0]]})

    Cancelling a task cancels its call on the server too.
    """

    _grpc: ClassVar[ModuleType] = grpc.aio

    async def run(
        self,
        name: str,
        inputs: Mapping[str, Input],
        attrs: Mapping[str, object] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | Default | None = Default.TIMEOUT,
        session: str | None = None,
        request_id: str | None = None,
    ) -> Result:
        """See Client.run."""
        images = await self._image_slots(name, timeout) if has_image_objects(inputs) else ()
        request = encode_request(name, inputs, attrs, outputs, self._shared, images=images)
        method = (
            self._run
            if session is None
            else partial(self._run_in, session, session_headers(session))
        )
        return decode_reply(await self._call(method, request, timeout, tracing_headers(request_id)))

    async def stream(
        self,
        name: str,
        frames: Iterable[Inputs] | AsyncIterable[Inputs],
        attrs: Mapping[str, object] | None = None,
        *,
        latest: bool = False,
        outputs: Sequence[str] | None = None,
        timeout: float | Default | None = Default.TIMEOUT,
        session: str | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[FrameResult, None]:
        """See Client.stream. `frames` is read on the event loop, so it must not block."""
        options = self._call_options(timeout, tracing_headers(request_id))
        method = partial(self._run_stream, metadata=options["metadata"])
        if session is not None:
            metadata = (*(options["metadata"] or ()), *session_headers(session))
            method = partial((await self._route(session)).run_stream, metadata=metadata)
        state = StreamState(name, attrs, outputs, options["timeout"], self._shared, latest=latest)
        stream = AsyncStream(
            state,
            checked_frames(name, frames, Iterable, AsyncIterable),
            partial(self._image_slots, name, timeout),
        )
        try:
            async with aclosing(stream.results(method)) as results:
                async for result in results:
                    yield result
        except grpc.RpcError as error:
            if error is state.source_error:
                raise
            if session is not None:
                self._affinity.note_failure(error)
            raise self._translate(error) from error
        except asyncio.CancelledError:
            self._raise_if_closed()
            raise

    @asynccontextmanager
    async def shared_array(
        self, shape: int | Iterable[int], dtype: DTypeLike, *, mode: int = 0o600
    ) -> AsyncIterator[Array]:
        """See Client.shared_array."""
        with self._shared.create(shape, dtype, mode) as shared:
            await self._call(self._register, shared.register)
            shared.path.unlink()
            try:
                yield shared.array
            finally:
                # If this call fails, the server frees the region once the file is unlocked.
                with suppress(LodserveError):
                    await self._call(self._unregister, shared.unregister)

    async def targets(self) -> list[target_pb2.Target]:
        """See Client.targets."""
        reply = await self._call(self._list_targets, inference_pb2.ListTargetsRequest())
        return list(reply.targets)

    async def describe(self, name: str) -> target_pb2.Target:
        """See Client.describe."""
        request = inference_pb2.DescribeRequest(target=name)
        target: target_pb2.Target = (await self._call(self._describe, request)).target
        return target

    async def status(self) -> inference_pb2.StatusResponse:
        """See Client.status."""
        request = inference_pb2.StatusRequest()
        status: inference_pb2.StatusResponse = await self._call(self._status, request)
        return status

    async def health(self) -> bool:
        """See Client.health."""
        try:
            return bool((await self._call(self._health, HEALTH_REQUEST)).status == SERVING)
        except UnavailableError as error:
            if is_not_serving(str(error)):
                return False
            raise

    async def close(self) -> None:
        """See Client.close."""
        self._closed = True
        for channel in (self._channel, *self._affinity.close()):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _route(self, session: str) -> Route:
        if not self._affinity.is_resolved:
            await asyncio.to_thread(self._affinity.resolve)
        return self._affinity.route(session)

    async def _run_in(
        self,
        session: str,
        headers: Headers,
        request: bytes,
        timeout: float | None,
        metadata: Headers | None,
    ) -> Any:
        route = await self._route(session)
        try:
            return await route.run(request, timeout=timeout, metadata=(*(metadata or ()), *headers))
        except grpc.RpcError as error:
            self._affinity.note_failure(error)
            raise

    async def _image_slots(self, name: str, timeout: float | Default | None) -> list[str]:
        request = inference_pb2.DescribeRequest(target=name)
        return image_slots((await self._call(self._describe, request, timeout)).target)

    async def _call(
        self,
        method: Any,
        request: object,
        timeout: float | Default | None = Default.TIMEOUT,
        headers: Headers = (),
    ) -> Any:
        options, started = self._call_options(timeout, headers), time.monotonic()
        retries = None
        try:
            while True:
                try:
                    return await method(request, **options)
                except grpc.RpcError as error:
                    retries = retries or Retries(self._retries, options["timeout"], started)
                    await asyncio.sleep(self._retry_pause(retries, error))
                options = self._call_options(retries.time_left(), headers)
        except grpc.RpcError as error:
            raise self._translate(error) from error
        except asyncio.CancelledError:
            self._raise_if_closed()
            raise

    def _raise_if_closed(self) -> None:
        """Raises a LodserveError if the call was cancelled only because the client was closed.

        gRPC raises asyncio.CancelledError then, which would end a task that nobody cancelled.
        """
        task = asyncio.current_task()
        if self._closed and task and not task.cancelling():
            raise CancelledError("the client is closed") from None
