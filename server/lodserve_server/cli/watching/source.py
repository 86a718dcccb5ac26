"""Reads the frames of a video file, a camera or a network stream with OpenCV."""

import re
import threading
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import cv2

from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_server.cli.call_arguments import expanded_path
from lodserve_server.cli.watching.feed import Frame
from lodserve_server.cli.watching.outage import Outage, note

_SILENCE_SECONDS = 10
_USUAL_RATE = 25.0
_HIGHEST_RATE = 240


class Source:
    """An open source. No message quotes an address, since any part of one may hold a password."""

    def __init__(self, text: str) -> None:
        self.path = None
        self._arguments: tuple[Any, ...]
        scheme = re.match(r"(\w+)://", text)
        if scheme:
            self.name = f"the {scheme[1].upper()} source"
            timeouts = (cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, cv2.CAP_PROP_READ_TIMEOUT_MSEC)
            options = [each for key in timeouts for each in (key, _SILENCE_SECONDS * 1000)]
            self._arguments = (text, cv2.CAP_FFMPEG, options)
            advice = "check its host, port, path and password"
        elif re.fullmatch(r"[0-9]{1,4}", text) or expanded_path(text).is_char_device():
            self.name = f"camera {text}"
            self._arguments = (int(text),) if text.isdecimal() else (text, cv2.CAP_V4L2)
            advice = "check that it is connected and free, and that you are in the group video"
        else:
            self.path = expanded_path(text).absolute()  # FFmpeg reads `a:b.mp4` as an address.
            self.name = "the source" if re.search("[@=]|:/", text) else text
            if not self.path.exists():
                raise InvalidArgumentError(
                    f"{self.name} is not a file, a camera's number, or an address such as rtsp://..."
                )
            self._arguments = (str(self.path), cv2.CAP_FFMPEG)
            advice = "it is unreadable, damaged, or no video that OpenCV decodes"
        self._capture = cv2.VideoCapture(*self._arguments)
        if not self._capture.isOpened():
            error = InvalidArgumentError if self.path else UnavailableError
            raise error(f"cannot open {self.name}: {advice}")
        self._length = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        is_download = text.lower().startswith(("http:", "https:")) and self._length > 1
        self.is_live = not (self.path or is_download)
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate: float = rate if 0 < rate <= _HIGHEST_RATE else _USUAL_RATE

    def frames(self, stopped: threading.Event) -> Iterator[Frame]:
        """A file's frames end with it. A live source is opened again until `stopped` is set."""
        try:
            yield from self._live_frames(stopped) if self.is_live else self._recorded_frames()
        finally:
            self._capture.release()

    def _recorded_frames(self) -> Iterator[Frame]:
        for number in count():
            has_frame, pixels = self._capture.read()
            if not has_frame:
                break
            yield Frame(number, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels)
        if not number:
            raise InvalidArgumentError(f"{self.name} has no frame that OpenCV decodes")
        # Some formats give only an estimate of their length.
        if number < 0.95 * self._length - 1:
            note(f"Warning: {self.name} ended after {number} of its {self._length:.0f} frames.")

    def _live_frames(self, stopped: threading.Event) -> Iterator[Frame]:
        numbers, outage = count(), Outage(self.name)
        while not stopped.is_set():
            has_frame, pixels = self._capture.read()
            if has_frame:
                outage.end()
                yield Frame(next(numbers), time.time(), pixels)
                continue
            self._capture.release()
            if not stopped.wait(outage.next_pause("it gives no frames")):
                self._capture = cv2.VideoCapture(*self._arguments)
