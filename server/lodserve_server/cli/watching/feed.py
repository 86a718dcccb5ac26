"""Hands a source's frames to one stream after another, and pairs them with their results."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lodserve_proto.dtypes import Array

_NO_PIXELS = np.zeros((0, 0, 3), np.uint8)
_MOST_FRAMES_HELD = 32
_MOST_FRAMES_NOTED = 1000
# A read from a silent camera cannot be interrupted, so `__exit__` waits only this long for it.
_LAST_READ_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Frame:
    number: int
    seconds: float  # The position in a file, or the Unix time at which a live frame was read.
    pixels: Array  # BGR


class Feed:
    """Reads on a thread of its own, so that a live source is drained even while no stream runs.

    Only a live source's newest frame waits. A file's frames all wait, and those that a broken
    stream left unanswered go to the next.
    """

    def __init__(
        self,
        frames: Callable[[threading.Event], Iterator[Frame]],
        *,
        is_live: bool,
        needs_pixels: bool,
    ) -> None:
        self._is_live = is_live
        self._holds_pixels = needs_pixels or not is_live
        self._most_sent = _MOST_FRAMES_HELD if self._holds_pixels else _MOST_FRAMES_NOTED
        self._waiting: deque[Frame] = deque(maxlen=1 if is_live else None)
        self._sent: deque[Frame] = deque()
        self._stream = 0
        self._has_ended = False
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._reader = threading.Thread(target=self._read, args=[frames], daemon=True)

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self.end_stream()
        self._reader.join(_LAST_READ_SECONDS)

    def for_stream(self) -> Iterator[Frame]:
        """Returns the frames to send, until the source ends or `end_stream` is called."""
        return self._frames_for(self._stream)

    def answered(self) -> Frame:
        """Returns the oldest frame that was sent. It has pixels if `needs_pixels` was set."""
        with self._changed:
            self._changed.notify_all()
            return self._sent.popleft()

    def end_stream(self) -> None:
        with self._changed:
            self._stream += 1
            if not self._is_live:
                self._waiting.extendleft(reversed(self._sent))
            self._sent.clear()
            self._changed.notify_all()

    def _frames_for(self, stream: int) -> Iterator[Frame]:
        def can_go_on() -> bool:
            if self._stream != stream:
                return True
            return len(self._sent) < self._most_sent if self._waiting else self._has_ended

        while True:
            with self._changed:
                self._changed.wait_for(can_go_on)
                if self._stream != stream:
                    return
                if not self._waiting:
                    break
                frame = self._waiting.popleft()
                self._sent.append(
                    frame if self._holds_pixels else replace(frame, pixels=_NO_PIXELS)
                )
                self._changed.notify_all()
            yield frame
        if self._error:
            raise self._error

    def _read(self, frames: Callable[[threading.Event], Iterator[Frame]]) -> None:
        try:
            for frame in frames(self._stopped):
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._is_live or not self._waiting or self._stopped.is_set()
                    )
                    if self._stopped.is_set():
                        return
                    self._waiting.append(frame)
                    self._changed.notify_all()
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()
