"""Streams frames to a server, and starts a new stream when one breaks."""

import time
import uuid
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

import cv2

from lodserve import (
    CancelledError,
    Client,
    DeadlineExceededError,
    FrameResult,
    InvalidArgumentError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
)
from lodserve_proto.attributes import Attribute
from lodserve_proto.tensor import Input
from lodserve_proto.v1.target_pb2 import Target
from lodserve_server.cli.detections import format_defaults, image_slot
from lodserve_server.cli.watching.feed import Feed, Frame
from lodserve_server.cli.watching.outage import Outage

_JPEG_QUALITY = 90


class Sender:
    def __init__(
        self,
        client: Client,
        target: Target,
        attrs: Mapping[str, Attribute],
        outputs: Sequence[str],
        *,
        jpeg: bool,
        session: str | None,
    ) -> None:
        self._client, self._name, self._outputs, self._jpeg = client, target.name, outputs, jpeg
        self._slot = image_slot(target)
        if not self._slot:
            raise InvalidArgumentError("watch needs a target with an image input")
        # An older server, or a pipeline with a pixel_format of its own, gets RGB.
        self._sends_bgr = "pixel_format" in format_defaults(target)
        if self._sends_bgr and attrs.get("pixel_format", "bgr") != "bgr":
            raise InvalidArgumentError("watch sets pixel_format itself, since OpenCV gives it BGR")
        self._attrs = {**attrs, "pixel_format": "bgr"} if self._sends_bgr else attrs
        # A stream's own state would end with it, and track ids would start again after a break.
        self._session = f"watch-{uuid.uuid4()}" if session is None else session

    def results(
        self, feed: Feed, *, latest: bool
    ) -> Generator[tuple[Frame, FrameResult], None, None]:
        """Yields each frame that was not dropped, with its result or its error."""
        outage, has_worked = Outage("the server"), False
        while True:
            stream = self._client.stream(
                self._name,
                map(self._inputs, feed.for_stream()),
                self._attrs,
                latest=latest,
                outputs=self._outputs,
                session=self._session,
            )
            try:
                with closing(stream):
                    for result in stream:
                        frame = feed.answered()
                        if result.dropped:
                            continue
                        outage.end()
                        # A request that is wrong from the start would fail on every frame.
                        if not has_worked and isinstance(
                            result.error, InvalidArgumentError | TooLargeError
                        ):
                            raise result.error
                        has_worked = has_worked or not result.error
                        yield frame, result
                return
            except (
                UnavailableError,
                OverloadedError,
                CancelledError,
                DeadlineExceededError,
            ) as error:
                feed.end_stream()
                time.sleep(outage.next_pause(str(error)))

    def _inputs(self, frame: Frame) -> dict[str, Input]:
        pixels = frame.pixels
        if self._jpeg:
            file = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
            return {self._slot: file.tobytes()}
        return {self._slot: pixels if self._sends_bgr else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)}
