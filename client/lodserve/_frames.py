"""The bookkeeping of `stream`, which both clients share. It does no I/O and takes no lock."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from lodserve._base import ERRORS
from lodserve._messages import Result, encode_request, fill_result
from lodserve._shared import SharedArrays
from lodserve_proto import codec
from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError
from lodserve_proto.tensor import Input
from lodserve_proto.v1.inference_pb2 import RunStreamRequest, RunStreamResponse

Inputs = Mapping[str, Input]
_Frames = TypeVar("_Frames")

ENDED_EARLY = "the server ended the stream before it had answered every frame"

# How far the source is read ahead of the consumer. With `latest`, most of these are dropped ones.
_MOST_FRAMES = 32
_MOST_LATEST_FRAMES = 1024
_MOST_BYTES = 32 * 2**20


class FrameResult(Result):
    """What became of one frame. If it failed or was dropped, it has no outputs."""

    index: int
    error: LodserveError | None = None
    dropped: bool = False
    timings = codec.Timings(0.0, 0.0, 0.0, 0.0)

    def __init__(self, index: int) -> None:
        self.index = index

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
class _Owed:
    result: FrameResult
    size: int = 0  # Of its request, until it is answered.


class Ledger:
    """Pairs frames with replies, and decides when a frame is sent.

    With `latest`, one frame at most is on its way: the next leaves at the server's receipt. Until
    then only the newest is held, so none grows old in a buffer, however slow the link or consumer.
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
        encode_request(name, {}, attrs, outputs)  # What would fail every frame fails the stream.
        self._encode: Callable[[Inputs, bytes], bytes] = lambda inputs, options: encode_request(
            name, inputs, attrs, outputs, shared, options
        )
        seconds = 0 if timeout is None else max(timeout, math.ulp(0))  # Zero means no limit.
        self._options = RunStreamRequest(
            timeout_seconds=seconds, latest=latest, wants_receipt=latest
        )
        self.latest = latest
        self._owed: deque[_Owed] = deque()  # A gap in its indices is a frame dropped here.
        self._bytes = 0
        self._offered = self._delivered = 0
        self._awaits_receipt = False
        self._held: tuple[_Owed, bytes] | None = None
        self.source_ended = False
        self.source_error: BaseException | None = None

    def has_room(self) -> bool:
        if self.latest:
            return len(self._owed) < _MOST_LATEST_FRAMES
        return len(self._owed) < _MOST_FRAMES and self._bytes < _MOST_BYTES

    def offer(self, inputs: Inputs) -> bytes | None:
        """Takes the source's next frame. Returns a message if one is to be sent now."""
        owed = _Owed(FrameResult(self._offered))
        self._offered += 1
        options = self._options
        skipped = options.skipped
        options.skipped = skipped + 1 if self._held else 0
        try:
            message = self._encode(inputs, options.SerializeToString())
        except LodserveError as error:
            options.skipped = skipped
            owed.result.error = error
            self._owed.append(owed)
            return None
        if self._held:
            self._bytes -= self._held[0].size
            self._owed.remove(self._held[0])
        owed.size = len(message)
        self._bytes += owed.size
        self._owed.append(owed)
        if self._awaits_receipt:
            self._held = (owed, message)
            return None
        self._awaits_receipt = self.latest
        return message

    def end_source(self, error: BaseException | None) -> None:
        self.source_ended, self.source_error = True, error

    def all_sent(self) -> bool:
        return self.source_ended and not self._held

    def is_idle(self) -> bool:
        """Whether only the source can bring anything new."""
        return not (self._owed or self.source_ended)

    def is_settled(self) -> bool:
        return self.source_ended and not self._owed

    def take(self) -> FrameResult | None:
        """The next result, if it is known."""
        if not self._owed:
            return None
        head = self._owed[0]
        if self._delivered < head.result.index:
            result = FrameResult(self._delivered)
            result.dropped = True
        elif not head.size:
            result = self._owed.popleft().result
        else:
            return None
        self._delivered += 1
        return result

    def receive(self, reply: bytes) -> bytes | None:
        """Takes a reply, after `take` gave None. Returns a message if one is to be sent now."""
        message, payloads = codec.parse_in_place(RunStreamResponse, reply, codec.OUTPUTS_FIELD)
        if message.receipt:
            held, self._held = self._held, None
            self._awaits_receipt = held is not None
            return held[1] if held else None
        head = self._owed[0]
        self._bytes -= head.size
        head.size = 0
        if message.HasField("error"):
            error = message.error
            head.result.error = ERRORS.get((error.code, error.reason), InternalError)(error.message)
        elif message.dropped:
            head.result.dropped = True
        else:
            fill_result(head.result, message, payloads)
        return None
