"""Saves frames with their detections as a video."""

from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image

from lodserve_proto.detections import Detections
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.drawing import draw
from lodserve_server.cli.watching.feed import Frame
from lodserve_server.cli.watching.source import Source

# OpenCV's wheels have no H.264 encoder.
_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
_LONGEST_GAP_SECONDS = 2


class Recording:
    """A video of the first frame's size. The file is made only once that frame has come."""

    def __init__(self, path: Path, source: Source) -> None:
        if path.suffix.lower() not in _CODECS:
            raise InvalidArgumentError(f"{path}: the name must end in {', '.join(_CODECS)}")
        if source.path and path.exists() and path.samefile(source.path):
            raise InvalidArgumentError(f"--save would replace the input {path}")
        self._path, self._source = path, source
        self._writer: Any = None
        self._last: Array | None = None
        self._written = self._next_tick = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._written:
            return
        self._writer.release()
        # OpenCV does not report a failed write, so the file's end is read back.
        saved = cv2.VideoCapture(str(self._path.absolute()), cv2.CAP_FFMPEG)
        saved.set(cv2.CAP_PROP_POS_FRAMES, max(self._written - 2, 0))
        if not saved.grab():
            raise InvalidArgumentError(f"{self._path} is incomplete; is its disk full?")

    def add(self, frame: Frame, found: Detections | None, *, is_text: bool) -> None:
        pixels = frame.pixels
        if found:
            picture = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            draw(picture, found, is_text=is_text)
            pixels = cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR)
        if self._last is None:
            self._open(pixels)
        elif pixels.shape != self._last.shape:
            pixels = cv2.resize(pixels, self._last.shape[1::-1])
        if self._source.is_live:
            self._fill_gap(frame.seconds)
        self._write(pixels)

    def _open(self, pixels: Array) -> None:
        codec = cv2.VideoWriter.fourcc(*_CODECS[self._path.suffix.lower()])
        self._writer = cv2.VideoWriter(
            str(self._path.absolute()),
            cv2.CAP_FFMPEG,
            codec,
            self._source.rate,
            pixels.shape[1::-1],
        )
        if not self._writer.isOpened():
            raise InvalidArgumentError(
                f"cannot write {self._path}: check its folder and your rights"
            )

    def _fill_gap(self, seconds: float) -> None:
        """Repeats the last picture in place of dropped frames, so that the video keeps its pace."""
        rate = self._source.rate
        tick = round(seconds * rate)
        if self._last is not None:
            for _ in range(min(tick - self._next_tick, round(_LONGEST_GAP_SECONDS * rate))):
                self._write(self._last)
        self._next_tick = max(self._next_tick, tick) + 1

    def _write(self, pixels: Array) -> None:
        self._last = pixels
        self._written += 1
        self._writer.write(pixels)
