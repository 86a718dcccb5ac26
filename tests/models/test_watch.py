"""`lodserve watch`, with a real server, a video file, and a live MJPEG source on loopback."""

import json
import math
import resource
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from lodserve_server.cli import main
from support.pipelines import write_pipeline
from support.server import PATIENCE_SECONDS, Server

FRAMES = 100
FINDER = """
[inputs]
Image = "image"
[attrs]
fail_at = -1
[steps.own]
python = "steps.py:f"
inputs = { images = "Image" }
attrs = { fail_at = "$fail_at" }
outputs = ["Out", "Red"]
[steps.track]
track = "own.Out"
[outputs]
TrackIds = "track"
Frame = "track.Frame"
Out = "own.Out"
Red = "own.Red"
"""
BOX_AROUND_RED = """
import numpy as np
from lodserve import Tensor

def f(images, fail_at):
    y, x = np.nonzero(images[0].data[..., 0] > 128)
    rows = [[3, 0.75, x.min(), y.min(), x.max(), y.max()]] if len(x) else []
    assert not rows or x.min() != fail_at
    return Tensor(np.float32(rows).reshape(-1, 6), [[0, len(rows)]]), np.array([len(x)])
"""
CLIENT_ONLY = """
import sys
sys.modules["lodserve_kernels._native"] = None
from lodserve_server.cli import main
main()
"""


def picture(number):
    """A red square, which moves 2 pixels a frame, in BGR."""
    pixels = np.zeros((96, 256, 3), np.uint8)
    pixels[48:80, 2 * number : 2 * number + 32, 2] = 255
    return pixels


def lefts(lines):
    return [line["detections"][0]["box"][0] for line in lines]


def frames_of(path):
    video = cv2.VideoCapture(str(path))
    while (frame := video.read()[1]) is not None:
        yield frame


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("watch")
    write_pipeline(root / "pipelines/finder", FINDER, steps_py=BOX_AROUND_RED)
    writer = cv2.VideoWriter(str(root / "a:b.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 20, (256, 96))
    for number in range(FRAMES):
        writer.write(picture(number))
    writer.release()
    return root


@pytest.fixture(scope="module")
def served(root):
    with Server("--pipelines", root / "pipelines") as server:
        yield server


@pytest.fixture
def watch(served, root, monkeypatch):
    monkeypatch.chdir(root)

    def run(line, code=0):
        runner = CliRunner(env={"LODSERVE_ADDRESS": served.address}, catch_exceptions=False)
        result = runner.invoke(main, ["watch", *shlex.split(line)])
        assert result.exit_code == code, result.output
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run


@contextmanager
def watching(address, *words):
    """The command as a process, in a client-only install."""
    command = [sys.executable, "-c", CLIENT_ONLY, "watch", "--address", address, *map(str, words)]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True, pipesize=4096) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def camera(number, port=0):
    """Serves one picture again and again, and gives its port."""
    jpeg, stopped = cv2.imencode(".jpg", picture(number))[1].tobytes(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            while not stopped.wait(0.02):
                self.wfile.write(head + jpeg + b"\r\n")

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            stopped.set()


def test_a_file_gives_every_frame_in_order_and_is_saved_with_its_boxes(watch):
    lines, said = watch("finder a:b.avi --save out.mp4")
    assert not said
    assert [(line["frame"], line["time"]) for line in lines] == [(n, n / 20) for n in range(FRAMES)]
    assert lefts(lines) == list(range(0, 2 * FRAMES, 2))
    assert lines[1]["detections"] == [
        {"label": "class 3", "class": 3, "score": 0.75, "box": [2, 48, 33, 79], "track_id": 1}
    ]
    assert lines[1]["outputs"]["Red"]["data"] == [32 * 32]
    saved = list(frames_of("out.mp4"))
    assert len(saved) == FRAMES
    assert saved[50][64, 116].tolist() == pytest.approx([0, 0, 255], abs=20)
    assert saved[50][34:46, 100:130].mean() > 60  # The tag.


@pytest.mark.parametrize("name", ["out.mkv", "out.avi"])
def test_the_other_containers_hold_every_frame(watch, name):
    watch(f"finder a:b.avi --save {name}")
    assert len(list(frames_of(name))) == FRAMES


def test_jpeg_gives_the_same_boxes(watch):
    lines, _ = watch("finder a:b.avi --jpeg")
    assert lefts(lines) == pytest.approx(range(0, 2 * FRAMES, 2), abs=1)


def test_a_failed_frame_has_a_line_and_the_rest_go_on(watch):
    lines, said = watch("finder a:b.avi --attr fail_at=6 --only Red", 1)
    assert [list(line)[2:] for line in lines[2:5]] == [["outputs"], ["error"], ["outputs"]]
    assert len(lines) == FRAMES
    assert "1 of the frames failed" in said


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("finder none.mp4", 1, "none.mp4 is not a file"),
        ("finder pipelines/finder/steps.py", 1, "no video that OpenCV decodes"),
        ("softmax a:b.avi", 1, "needs a target with an image input"),
        ("finder a:b.avi --attr pixel_format=nv12", 1, "sets pixel_format itself"),
        ("finder a:b.avi --only Blue", 1, "unknown output 'Blue'"),
        ("finder a:b.avi --save a:b.avi", 1, "would replace the input"),
        ("finder a:b.avi --save x.gif", 1, "must end in .mp4"),
        ("finder a:b.avi --save no/x.mp4", 1, "cannot write no/x.mp4"),
        ("finder a:b.avi --save x.mp4 --only Red", 1, "--save: detections need the output Out"),
        ("finder me:secret@127.0.0.1/a", 1, "the source is not a file"),
        ("rtsp://me:secret@127.0.0.1/a finder", 2, "one TARGET and then one SOURCE"),
        ("finder x rtsp://me:secret@127.0.0.1/a", 2, "one TARGET and then one SOURCE"),
    ],
)
def test_a_mistake_is_named(watch, line, code, cause):
    lines, said = watch(line, code)
    assert cause in said
    assert not lines
    assert "secret" not in said


def test_a_missing_extra_is_named(watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "lodserve[video]" in watch("finder a:b.avi", 1)[1]


def test_a_live_source_is_reopened_and_its_video_is_whole_after_a_signal(served, tmp_path):
    first = camera(10)
    port = first.__enter__()
    address, path = f"http://me:secret@127.0.0.1:{port}/?key=secret", tmp_path / "live.mp4"
    with watching(served.address, "finder", address, "--save", path) as process:
        try:
            lines = [json.loads(process.stdout.readline())]
        finally:
            first.__exit__(None, None, None)
        assert process.stderr.readline().startswith("Lost the HTTP source")
        with camera(60, port):
            while lefts(lines)[-1] < 100:
                lines.append(json.loads(process.stdout.readline()))
            process.send_signal(signal.SIGTERM)
            rest, said = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, said) == (0, "Reconnected to the HTTP source.\n")
    assert "secret" not in rest
    assert np.diff([line["frame"] for line in lines]).min() > 0
    saved = list(frames_of(path))
    assert len(saved) >= len(lines)
    assert min(saved[0][64, 36, 2], saved[-1][64, 136, 2]) > 200


def test_a_file_loses_no_frame_when_the_server_restarts(root, tmp_path):
    path = tmp_path / "s"
    flags = ("--pipelines", root / "pipelines", "--unix", path)
    video = Path(root, "a:b.avi")
    with Server(*flags) as first, watching(f"unix:{path}", "finder", video) as process:
        # The small pipe holds the command back, so frames are left when the server dies.
        lines = [json.loads(process.stdout.buffer.raw.readline())]
        first.process.kill()
        first.process.wait()
        with Server(*flags):
            lines += [json.loads(process.stdout.readline()) for _ in range(FRAMES - 1)]
            process.stdout.close()
            assert process.wait(PATIENCE_SECONDS) == 0
        said = process.stderr.read().splitlines()
    assert [line["frame"] for line in lines] == list(range(FRAMES))
    assert lefts(lines) == list(range(0, 2 * FRAMES, 2))
    assert [line.split()[0] for line in said] == ["Lost", "Reconnected"]


def test_a_trackers_state_outlasts_a_broken_connection(served, root):
    host, port = served.address.split(":")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_SECONDS)
        address = f"127.0.0.1:{listener.getsockname()[1]}"

        def relay(most_bytes):
            with listener.accept()[0] as near, socket.create_connection((host, port)) as far:
                while most_bytes > 0:
                    source = select.select([far, near], [], [], PATIENCE_SECONDS)[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(data)
                    most_bytes -= len(data)

        def relay_with_a_break():
            relay(picture(0).nbytes * FRAMES // 2)
            with suppress(ConnectionError):
                relay(math.inf)

        threading.Thread(target=relay_with_a_break, daemon=True).start()
        with watching(address, "finder", root / "a:b.avi") as process:
            printed, said = process.communicate(timeout=PATIENCE_SECONDS)
    lines = [json.loads(line) for line in printed.splitlines()]
    assert said.startswith("Lost the server")
    assert lefts(lines) == list(range(0, 2 * FRAMES, 2))
    assert np.diff([line["outputs"]["Frame"]["data"][0] for line in lines]).min() > 0


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_that_was_cut_short_is_an_error(served, root, tmp_path, name):
    with watching(served.address, "finder", root / "a:b.avi", "--save", tmp_path / name) as process:
        process.stdout.buffer.raw.readline()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))
        said = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert (process.returncode, "is incomplete" in said) == (1, True)


def test_a_closed_pipe_ends_it_quietly(served, root):
    with watching(served.address, "finder", root / "a:b.avi") as process:
        process.stdout.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (0, "")
