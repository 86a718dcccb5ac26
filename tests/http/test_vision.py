"""DeepStack's routes, with curl, on a server that asks for a token."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from support.curl import curl
from support.detect import install_detect
from support.server import Server, wait_until

TOKEN = "a-token-of-some-length-0123456789"
KEY, BEARER = ["-F", f"api_key={TOKEN}"], ["-H", f"Authorization: Bearer {TOKEN}"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, workloads):
    folder = tmp_path_factory.mktemp("pipelines")
    install_detect(folder, workloads)
    (tokens := tmp_path_factory.mktemp("access") / "tokens").write_text(TOKEN)
    flags = ["--pipelines", folder, "--token-file", tokens, "--client-timeout", 2]
    with Server("--http-port", 0, *flags) as server:
        yield server


@pytest.fixture
def coffee(workloads):
    return ["-F", f"image=@{workloads / 'coffee.jpg'}"]


def padded(workloads, folder, size):
    """The photo as a file of `size` bytes."""
    (file := folder / "padded.jpg").write_bytes((workloads / "coffee.jpg").read_bytes().ljust(size))
    return ["-F", f"image=@{file}"]


def post(server, route, *arguments):
    return curl(f"{server.http_url}/v1/vision/{route}", *arguments)


def test_predictions_are_the_detections_in_whole_pixels(server, coffee):
    query = "score_threshold=0.3&post_threshold=0.3"
    (found,) = curl(f"{server.http_url}/v1/run/detect?{query}", *BEARER, *coffee)[1]["detections"]
    corners = ["x_min", "y_min", "x_max", "y_max"]
    expected = [
        {"label": each["label"], "confidence": each["score"]}
        | dict(zip(corners, map(round, each["box"]), strict=True))
        for each in found
    ]
    assert expected[-1]["confidence"] < 0.5 < expected[0]["confidence"]
    status, reply = post(server, "custom/detect", *KEY, *coffee, "-F", "min_confidence=0.3")
    assert (status, reply["success"], reply["predictions"]) == (200, True, expected)
    assert all(type(each[name]) is int for each in reply["predictions"] for name in corners)
    best = f"min_confidence={expected[0]['confidence']}"
    assert (
        post(server, "custom/detect", *KEY, *coffee, "-F", best)[1]["predictions"] == expected[:1]
    )


def test_detection_has_the_labels_that_frigate_knows(server, coffee):
    def labels(route):
        reply = post(server, f"{route}?classes=diningtable", *KEY, *coffee, "-Fmin_confidence=0.1")
        return {each["label"] for each in reply[1]["predictions"]}

    assert (labels("detection"), labels("custom/detect")) == ({"dining table"}, {"diningtable"})


def test_the_token_may_be_in_the_form(server, coffee, workloads, tmp_path):
    large = padded(workloads, tmp_path, 2 << 20)
    for arguments in (KEY + coffee, coffee + KEY, BEARER + coffee, KEY + large, large + KEY):
        status, reply = post(server, "detection", *arguments)
        assert status == 200
        assert reply["predictions"]
    for key in ([], ["-F", "api_key="], ["-F", "api_key=wrong"]):
        status, reply = post(server, "detection", *key, *coffee)
        assert (status, reply["success"]) == (401, False)
    assert curl(f"{server.http_url}/v1/run/detect", *KEY, *coffee)[0] == 401
    huge = padded(workloads, tmp_path, 5 << 20)
    assert post(server, "detection", *KEY, *huge)[0] == 200
    assert "first 4 MiB" in post(server, "detection", *huge, *KEY)[1]["error"]


def test_stalled_uploads_without_a_token_are_few_and_are_closed(
    server, coffee, workloads, tmp_path
):
    late, url = padded(workloads, tmp_path, 1 << 19) + KEY, urlsplit(server.http_url)
    head = (
        b"POST /v1/vision/detection HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    )
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection((url.hostname, url.port), 60))
            for _ in range(4)
        ]
        for each in stalled:
            each.sendall(head + bytes(100_000))
        wait_until(lambda: post(server, "detection", *late)[0] == 429)
        assert post(server, "detection", *KEY, *coffee)[0] == 200
        assert [each.recv(1) for each in stalled] == [b""] * 4
    assert post(server, "detection", *late)[0] == 200


@pytest.mark.parametrize(
    ("route", "arguments", "status", "message"),
    [
        ("detection", [], 400, "its field image"),
        ("detection", ["-F", "image=x", "-F", "min_confidence=40"], 400, "from 0 to 1, not '40'"),
        ("detection", ["-F", "image=x", "-F", "image=y"], 400, "send one image"),
        ("custom/softmax", ["-F", "image=x"], 400, "softmax: is no detector"),
        ("custom/nosuch", ["-F", "image=x"], 404, "unknown target"),
    ],
)
def test_errors_have_success_false(server, route, arguments, status, message):
    got, reply = post(server, route, *KEY, *arguments)
    assert (got, reply["success"]) == (status, False)
    assert message in reply["error"]
