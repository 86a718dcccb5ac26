import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from lodserve import FrameResult
from lodserve_proto.detections import Detections, detections_json, has_text_lines, other_outputs
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.call_arguments import attr_option, read_attrs
from lodserve_server.cli.connection import access_options, address_option, connected, timeout_option
from lodserve_server.cli.detections import for_images
from lodserve_server.cli.terminal import print_json
from lodserve_server.cli.watching.feed import Feed, Frame
from lodserve_server.json_tensors import to_json

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command(context_settings={"allow_extra_args": True})
@click.argument("target")
@click.argument("place", metavar="SOURCE")
@attr_option
@click.option("--only", multiple=True, metavar="SLOT", help="An output to return, instead of all.")
@click.option("--jpeg", is_flag=True, help="Send frames as JPEG, for a server across a network.")
@click.option(
    "--save",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the video with its detections, as .mp4, .mkv or .avi.",
)
@click.option("--session", metavar="NAME", help="Whose state to use; a new session unless given.")
@address_option
@access_options
@timeout_option
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def watch(
    target: str,
    place: str,
    attrs: tuple[str, ...],
    only: tuple[str, ...],
    jpeg: bool,
    path: Path | None,
    session: str | None,
    address: str | None,
    timeout: float,
) -> None:
    """Run a pipeline on a video, and print a line of JSON for each frame.

    SOURCE is a video file, a camera's number or device, or an RTSP or HTTP address. This command
    reads it, not the server. A file gives every frame, and a live source its newest.

    \b
    lodserve watch detect street.mp4 --save boxes.mp4
    lodserve watch detect 0 --attr post_threshold=0.6
    lodserve watch detect rtsp://camera.local/stream --address box1:8001 --jpeg
    """
    # The usual errors would quote a misplaced address, with its password.
    if "://" in target or click.get_current_context().args:
        raise click.UsageError("give one TARGET and then one SOURCE")
    _prepare_opencv()
    from lodserve_server.cli.watching.recording import Recording
    from lodserve_server.cli.watching.sender import Sender
    from lodserve_server.cli.watching.source import Source

    failures = 0
    with _until_stopped(), connected(address, timeout) as client, ExitStack() as stack:
        declaration = client.describe(target)
        try:
            values = read_attrs(declaration, attrs)
            sender = Sender(client, declaration, values, only, jpeg=jpeg, session=session)
        except InvalidArgumentError as error:
            raise error.within(target) from None
        source = Source(place)
        recording = stack.enter_context(Recording(path, source)) if path else None
        feed = Feed(source.frames, is_live=source.is_live, needs_pixels=bool(path))
        results = sender.results(stack.enter_context(feed), latest=source.is_live)
        for frame, result in stack.enter_context(closing(results)):
            failures += result.error is not None
            found = _detections(result, required=bool(path))
            if recording:
                recording.add(frame, found, is_text=has_text_lines(result))
            print_json(_line(frame, result, found), indent=None)
        if failures:
            raise click.ClickException(f"{failures} of the frames failed; their lines say why")


def _prepare_opencv() -> None:
    if not (find_spec("cv2") and find_spec("PIL")):
        raise InvalidArgumentError("watch needs OpenCV and Pillow: pip install 'lodserve[video]'")
    # These logs quote addresses with their passwords, and FFmpeg's would go to standard output.
    os.environ.update(OPENCV_LOG_LEVEL="SILENT", OPENCV_FFMPEG_LOGLEVEL="-8")


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Leaves the block quietly on a signal to stop, or once standard output has no reader."""

    def stop(*_: object) -> None:
        # A second signal must not interrupt the closing of the video.
        for number in before:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        for number, handler in before.items():
            if number != signal.SIGHUP or handler != signal.SIG_IGN:  # nohup ignores it.
                signal.signal(number, stop)
        yield
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:
        # Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _detections(result: FrameResult, *, required: bool) -> Detections | None:
    if result.error:
        return None
    try:
        if required or ("Out" in result and (result["Out"].lod or "Labels" in result)):
            return for_images(result, 1)[0]
    except InvalidArgumentError as error:
        if required:
            raise error.within("--save") from None
    return None


def _line(frame: Frame, result: FrameResult, found: Detections | None) -> dict[str, Any]:
    line: dict[str, Any] = {"frame": frame.number, "time": round(frame.seconds, 3)}
    if result.error:
        line["error"] = str(result.error)
    if found is not None:
        line["detections"] = detections_json(found)
    if outputs := result if found is None else other_outputs(result):
        line["outputs"] = {slot: to_json(tensor) for slot, tensor in outputs.items()}
    return line
