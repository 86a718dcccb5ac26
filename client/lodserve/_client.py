"""The blocking client."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Self

import grpc
from numpy.typing import DTypeLike

from lodserve._base import HEALTH_REQUEST, SERVING, BaseClient, Default, session_headers
from lodserve._frames import FrameResult, Inputs, StreamState, checked_frames
from lodserve._grpc_internals import is_not_serving
from lodserve._headers import Headers, tracing_headers
from lodserve._messages import Result, decode_reply, encode_request
from lodserve._retries import Retries
from lodserve._stream import Stream
from lodserve_proto.codec import image_slots
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import LodserveError, UnavailableError
from lodserve_proto.image_objects import has_image_objects
from lodserve_proto.tensor import Input
from lodserve_proto.v1 import inference_pb2, target_pb2


class Client(BaseClient):
    """A connection to one server or several. Threads may share it.

        with Client("localhost:8001", timeout=5.0) as client:
            client.run("softmax", {"X": [[1.0, 2.0, 3.0]]})["Out"].data

    `timeout` is each call's limit in seconds, or None for no limit. Within it, a call that the
    server refuses as busy is sent again up to `retries` times. `tls` is a TLS, or True for a
    certificate from a public authority. `token` is a bearer token, or the Path of a file with one.
    Every failure is a LodserveError.
    """

    _grpc: ClassVar[ModuleType] = grpc

    def run(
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
        """Runs an operator or a pipeline, and returns all its outputs or those in `outputs`.

        An input is a Tensor, an array or nested list, a list of tensors or arrays for a list
        slot, or bytes or str, or a list of them. Output arrays are read-only. For a pipeline that
        keeps state, such as a tracker's, calls with the same `session` are frames of one video.
        `request_id` names the call in the server's log and traces.
        """
        images = self._image_slots(name, timeout) if has_image_objects(inputs) else ()
        request = encode_request(name, inputs, attrs, outputs, self._shared, images=images)
        method = (
            self._run
            if session is None
            else partial(self._run_in, session, session_headers(session))
        )
        return decode_reply(self._call(method, request, timeout, tracing_headers(request_id)))

    def stream(
        self,
        name: str,
        frames: Iterable[Inputs],
        attrs: Mapping[str, object] | None = None,
        *,
        latest: bool = False,
        outputs: Sequence[str] | None = None,
        timeout: float | Default | None = Default.TIMEOUT,
        session: str | None = None,
        request_id: str | None = None,
    ) -> Generator[FrameResult, None, None]:
        """Runs a target on each of `frames`, several at a time, and yields one result for each.

        Results come in order, and a frame that fails does not end the stream. With `latest`, a
        frame that still waits when a newer one comes is dropped. `timeout` limits each frame, not
        the stream. `frames` is read on another thread. A pipeline's state ends with the stream,
        unless it belongs to a `session`. Every frame has the stream's `request_id`.
        """
        options = self._call_options(timeout, tracing_headers(request_id))
        method = partial(self._run_stream, metadata=options["metadata"])
        if session is not None:
            metadata = (*(options["metadata"] or ()), *session_headers(session))
            method = partial(self._affinity.route(session).run_stream, metadata=metadata)
        state = StreamState(name, attrs, outputs, options["timeout"], self._shared, latest=latest)
        stream = Stream(
            state,
            iter(checked_frames(name, frames, Iterable)),
            partial(self._image_slots, name, timeout),
        )
        try:
            yield from stream.results(method)
        except grpc.RpcError as error:
            if error is state.source_error:
                raise
            if session is not None:
                self._affinity.note_failure(error)
            raise self._translate(error) from error

    @contextmanager
    def shared_array(
        self, shape: int | Iterable[int], dtype: DTypeLike, *, mode: int = 0o600
    ) -> Iterator[Array]:
        """An array of zeros in shared memory, which a call refers to instead of sending it.

            with client.shared_array((1080, 1920, 3), "uint8") as frame:
                frame[:] = pixels
                client.run("detect", {"Image": frame})

        The server must run on this box with --shared-memory, and `mode` must let its user open
        the file. Do not change the data while a call that uses it is under way.
        """
        with self._shared.create(shape, dtype, mode) as shared:
            self._call(self._register, shared.register)
            shared.path.unlink()
            try:
                yield shared.array
            finally:
                # If this call fails, the server frees the region once the file is unlocked.
                with suppress(LodserveError):
                    self._call(self._unregister, shared.unregister)

    def targets(self) -> list[target_pb2.Target]:
        """The declaration of everything that the server can run."""
        return list(self._call(self._list_targets, inference_pb2.ListTargetsRequest()).targets)

    def describe(self, name: str) -> target_pb2.Target:
        """One target's slots, attributes and documentation."""
        request = inference_pb2.DescribeRequest(target=name)
        target: target_pb2.Target = self._call(self._describe, request).target
        return target

    def status(self) -> inference_pb2.StatusResponse:
        """The server's workers and load."""
        status: inference_pb2.StatusResponse = self._call(
            self._status, inference_pb2.StatusRequest()
        )
        return status

    def health(self) -> bool:
        """Whether a server takes calls. Raises UnavailableError if none can be reached."""
        try:
            return bool(self._call(self._health, HEALTH_REQUEST).status == SERVING)
        except UnavailableError as error:
            if is_not_serving(str(error)):
                return False
            raise

    def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._closed = True
        for channel in (self._channel, *self._affinity.close()):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_in(
        self,
        session: str,
        headers: Headers,
        request: bytes,
        timeout: float | None,
        metadata: Headers | None,
    ) -> Any:
        route = self._affinity.route(session)
        try:
            return route.run(request, timeout=timeout, metadata=(*(metadata or ()), *headers))
        except grpc.RpcError as error:
            self._affinity.note_failure(error)
            raise

    def _image_slots(self, name: str, timeout: float | Default | None) -> list[str]:
        request = inference_pb2.DescribeRequest(target=name)
        return image_slots((self._call(self._describe, request, timeout)).target)

    def _call(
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
                    return method(request, **options)
                except grpc.RpcError as error:
                    retries = retries or Retries(self._retries, options["timeout"], started)
                    time.sleep(self._retry_pause(retries, error))
                options = self._call_options(retries.time_left(), headers)
        except grpc.RpcError as error:
            raise self._translate(error) from error
