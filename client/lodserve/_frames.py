"""The state of a `stream` call, which both clients share. It does no I/O and takes no lock."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from lodserve._base import ERRORS
from lodserve._messages import Result, encode_request, fill_result
from lodserve._shared import SharedArrays
from lodserve_proto import codec
from lodserve_proto.constants import (
    STREAM_WINDOW_BYTES,
    STREAM_WINDOW_FRAMES,
    STREAM_WINDOW_LATEST_FRAMES,
)
from lodserve_proto.detections import Detections
from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError
from lodserve_proto.image_objects import has_image_objects
from lodserve_proto.tensor import Input
from lodserve_proto.v1.inference_pb2 import RunStreamRequest, RunStreamResponse

Inputs = Mapping[str, Input]
_Frames = TypeVar("_Frames")

ENDED_EARLY = "the server ended the stream before it had answered every frame"


class FrameResult(Result):
    """The result of one frame. A frame that failed or was dropped has no outputs."""

    index: int
    error: LodserveError | None = None
    dropped: bool = False
    timings = codec.Timings(0.0, 0.0, 0.0, 0.0)

    def __init__(self, index: int) -> None:
        self.index = index
        self.step_timings = {}

    def detections(self, *, sort: bool = True) -> list[Detections]:
        if self.error or self.dropped:
            self.__missing__("Out")
        return super().detections(sort=sort)

    def __missing__(self, slot: str) -> NoReturn:
        if self.error:
            raise self.error
        if self.dropped:
            raise KeyError(f"frame {self.index} was dropped for a newer one, so it has no outputs")
        super().__missing__(slot)


def checked_frames(name: str, frames: _Frames, *kinds: type) -> _Frames:
    if isinstance(frames, Mapping | str | bytes) or not isinstance(frames, kinds):
        raise InvalidArgumentError(
            f"{name}: frames is of type {type(frames).__name__}, "
            "but must be an iterable that gives one mapping of inputs for each frame"
        )
    return frames


@dataclass(slots=True, eq=False)
class _PendingFrame:
    """A frame whose result the consumer has not taken yet."""

    result: FrameResult
    size: int = 0  # This is the request's size in bytes, or 0 once the result is known.


class StreamState:
    """Pairs frames with replies, and decides when a frame is sent.

    With `latest`, at most one frame is in transit, and the next is sent when the server's receipt
    arrives. Until then only the newest frame is kept, so that no frame grows old in a buffer,
    however slow the link or the consumer is.
    """

    def __init__(
        self,
        name: str,
        attrs: Mapping[str, object] | None,
        outputs: Sequence[str] | None,
        timeout: float | None,
        shared: SharedArrays,
        *,
        latest: bool,
    ) -> None:
        # A bad name or attribute would fail every frame, so it fails the stream here instead.
        encode_request(name, {}, attrs, outputs)
        # The server is asked for these only once a frame holds an image object.
        self.image_slots: list[str] | None = None
        self._encode: Callable[[Inputs, bytes], bytes] = lambda inputs, options: encode_request(
            name, inputs, attrs, outputs, shared, options, self.image_slots or ()
        )
        seconds = 0 if timeout is None else max(timeout, math.ulp(0))  # Zero means no limit.
        self._options = RunStreamRequest(
            timeout_seconds=seconds, latest=latest, wants_receipt=latest
        )
        self.latest = latest
        # A gap in these frames' indices stands for a frame that was dropped before it was sent.
        self._pending: deque[_PendingFrame] = deque()
        self._bytes = 0
        self._offered = self._delivered = 0
        self._awaits_receipt = False
        self._unsent: tuple[_PendingFrame, bytes] | None = None
        self.source_ended = False
        self.source_error: BaseException | None = None

    def has_room(self) -> bool:
        """Whether the source may be read further ahead of the consumer."""
        if self.latest:
            return len(self._pending) < STREAM_WINDOW_LATEST_FRAMES
        return len(self._pending) < STREAM_WINDOW_FRAMES and self._bytes < STREAM_WINDOW_BYTES

    def needs_image_slots(self, inputs: Inputs) -> bool:
        return self.image_slots is None and has_image_objects(inputs)

    def offer(self, inputs: Inputs) -> bytes | None:
        """Takes the source's next frame. Returns a message if one is to be sent now."""
        frame = _PendingFrame(FrameResult(self._offered))
        self._offered += 1
        options = self._options
        skipped = options.skipped
        options.skipped = skipped + 1 if self._unsent else 0
        try:
            message = self._encode(inputs, options.SerializeToString())
        except LodserveError as error:
            options.skipped = skipped
            frame.result.error = error
            self._pending.append(frame)
            return None
        if self._unsent:
            self._bytes -= self._unsent[0].size
            self._pending.remove(self._unsent[0])
        frame.size = len(message)
        self._bytes += frame.size
        self._pending.append(frame)
        if self._awaits_receipt:
            self._unsent = (frame, message)
            return None
        self._awaits_receipt = self.latest
        return message

    def end_source(self, error: BaseException | None) -> None:
        self.source_ended, self.source_error = True, error

    def all_sent(self) -> bool:
        return self.source_ended and not self._unsent

    def waits_for_source(self) -> bool:
        """Whether no reply is due until the source gives another frame."""
        return not (self._pending or self.source_ended)

    def is_finished(self) -> bool:
        return self.source_ended and not self._pending

    def take(self) -> FrameResult | None:
        """Removes and returns the next result, or returns None if it is not known yet."""
        if not self._pending:
            return None
        oldest = self._pending[0]
        if self._delivered < oldest.result.index:
            result = FrameResult(self._delivered)
            result.dropped = True
        elif not oldest.size:
            result = self._pending.popleft().result
        else:
            return None
        self._delivered += 1
        return result

    def receive(self, reply: bytes) -> bytes | None:
        """Takes a reply, after `take` gave None. Returns a message if one is to be sent now."""
        message, payloads = codec.parse_in_place(RunStreamResponse, reply, codec.OUTPUTS_FIELD)
        if message.receipt:
            unsent, self._unsent = self._unsent, None
            self._awaits_receipt = unsent is not None
            return unsent[1] if unsent else None
        oldest = self._pending[0]
        self._bytes -= oldest.size
        oldest.size = 0
        if message.HasField("error"):
            error = message.error
            oldest.result.error = ERRORS.get((error.code, error.reason), InternalError)(
                error.message
            )
        elif message.dropped:
            oldest.result.dropped = True
        else:
            fill_result(oldest.result, message, payloads)
        return None
