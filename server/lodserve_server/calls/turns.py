"""One state, and the order in which its frames may use it.

A frame takes a turn when it arrives. The event loop and the workers both use turns, and neither
ever waits for one: a run that comes too early pauses, and the scheduler resumes it.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic

from lodserve_proto.errors import CancelledError, InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import trusted_tensor
from lodserve_proto.wording import byte_size
from lodserve_server.pipelines.state import Outputs, StepState, size_of

_MOST_REMEMBERED_CALLS = 128


@dataclass(slots=True, eq=False)
class _Frame:
    """A call that is sent again shares this with its first try."""

    number: int
    # The outputs of each step that has seen it, or None once they were dropped to save memory.
    outputs: dict[Hashable, Outputs | None] = field(default_factory=dict)
    nbytes: int = 0


@dataclass(slots=True)
class _Kept:
    state: StepState = field(default_factory=StepState)
    last_frame: int | None = None
    nbytes: int = 0


class State:
    """What a pipeline's steps keep for one stream or session."""

    def __init__(self, caller: str, max_bytes: int) -> None:
        self.caller = caller  # The connection that began it.
        self.used = monotonic()
        self.nbytes = 0
        self.has_ended = False
        self.frames = 0
        self._max_bytes = max_bytes
        self._changed = threading.Condition()
        self._turns: dict[Turn, None] = {}  # In order of arrival.
        self._calls: dict[str, _Frame] = {}  # By call id, oldest first.
        self._kept: dict[Hashable, _Kept] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._turns)

    @property
    def is_empty(self) -> bool:
        return not self._kept

    def take_turn(self, version: str, call_id: str, skipped: int, *, ends: bool) -> "Turn":
        with self._changed:
            frame = self._calls.get(call_id)
            if frame is None:
                self.frames += 1 + skipped
                frame = _Frame(self.frames)
                if call_id:
                    self._calls[call_id] = frame
                    if len(self._calls) > _MOST_REMEMBERED_CALLS:
                        del self._calls[next(iter(self._calls))]
            turn = Turn(self, frame, version, is_remembered=bool(call_id))
            self.has_ended = ends
            self._turns[turn] = None
            return turn

    def _measure(self, kept: _Kept) -> None:
        """Keeps the state within its limit. The answers to old calls are the first to go."""
        kept.nbytes = size_of(kept.state.value, self._max_bytes)
        with self._changed:
            size = sum(each.nbytes for each in self._kept.values())
            if is_too_large := size > self._max_bytes:
                size -= kept.nbytes
                kept.state, kept.nbytes = StepState(), 0
            for frame in reversed(self._calls.values()):
                if size + frame.nbytes > self._max_bytes:
                    frame.outputs, frame.nbytes = dict.fromkeys(frame.outputs), 0
                size += frame.nbytes
            self.nbytes = size
        if is_too_large:
            limit = byte_size(self._max_bytes)
            raise TooLargeError(f"its state passed --max-state-size ({limit}), and was emptied")


class Turn:
    """A frame's place in the order. Close it when its call ends, however that comes about."""

    def __init__(self, state: State, frame: _Frame, version: str, *, is_remembered: bool) -> None:
        self.on_release: Callable[[], object] | None = None  # Told that a later frame may go on.
        self._state = state
        self._frame = frame
        self._version = version
        self._is_remembered = is_remembered
        self._outputs: dict[Hashable, Outputs] = {}  # For a run that starts over.
        self._is_applying = self._is_closed = False

    def is_due(self) -> bool:
        return self.is_among_first(1)

    def is_among_first(self, count: int) -> bool:
        """Also true once the turn is over."""
        with self._state._changed:
            turns = self._state._turns
            return self not in turns or self in islice(turns, count)

    def wait(self) -> None:
        """For a caller's own thread, never for a worker."""
        with self._state._changed:
            self._state._changed.wait_for(self.is_due)

    def apply(
        self, key: Hashable, step: Callable[[StepState], Outputs], *, is_last: bool
    ) -> Outputs:
        if key not in self._outputs:
            with self._state._changed:
                if self._is_closed:
                    raise CancelledError("the call has ended")
                self._is_applying = True
            try:
                is_repeat = key in self._frame.outputs
                self._outputs[key] = self._recall(key) if is_repeat else self._advance(key, step)
            finally:
                with self._state._changed:
                    self._is_applying = False
                    if self._is_closed or (is_last and key in self._outputs):
                        self._release()
        return _copied(self._outputs[key])  # A later step may write into what it is given.

    def close(self) -> None:
        with self._state._changed:
            self._is_closed = True
            if not self._is_applying:
                self._release()

    def refuse(self) -> None:
        """Closes the newest turn, whose call may come again. That call has not ended the state."""
        self._state.has_ended = False
        self.close()

    def _recall(self, key: Hashable) -> Outputs:
        if (outputs := self._frame.outputs[key]) is None:
            raise InvalidArgumentError(
                "the session has had this call already, and --max-state-size left no room for "
                "its answer"
            )
        return outputs

    def _advance(self, key: Hashable, step: Callable[[StepState], Outputs]) -> Outputs:
        state, frame = self._state, self._frame
        with state._changed:
            kept = state._kept.setdefault(key, _Kept())
        last = frame.number - 1 if kept.last_frame is None else kept.last_frame
        kept.state.version, kept.state.missed = self._version, max(frame.number - last - 1, 0)
        try:
            # The outputs may be part of the state, which the next frame will change.
            outputs = _copied(step(kept.state))
            kept.last_frame = max(frame.number, last)
            if self._is_remembered:
                frame.outputs[key] = outputs
                frame.nbytes += size_of(outputs, state._max_bytes)
        finally:
            state._measure(kept)
        return outputs

    def _release(self) -> None:
        state = self._state
        if self in state._turns:
            state.used = monotonic()
            del state._turns[self]
            state._changed.notify_all()
            if state._turns and self.on_release:
                self.on_release()


def _copied(outputs: Outputs) -> Outputs:
    return {name: trusted_tensor(each.data.copy(), each.lod) for name, each in outputs.items()}
