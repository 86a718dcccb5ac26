"""/v1/run in each of its forms, and the targets and the status, with curl."""

import base64
import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from lodserve import Client
from lodserve_proto.detections import detections_json
from lodserve_server.cli import main
from support.curl import curl
from support.detect import install_detect
from support.server import Server

ECHO = """
format = 2
[inputs]
{inputs}
[attrs]
limit = inf
[steps.same]
python = "steps.py:same"
inputs = {{ input = "In" }}
attrs = {{ limit = "$limit" }}
[outputs]
Out = "same"
"""
LIMITS = ("--max-values", 500_000, "--max-message-size", "8MiB")
INPUTS = {
    "text": 'In = { type = "string", example = ["a"] }',
    "groups": 'In = { type = "string", lod_levels = 1 }',
    "files": 'In = { type = "bytes" }',
    "numbers": 'In = { type = "float32", example = [1.0] }',
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, workloads):
    folder = tmp_path_factory.mktemp("pipelines")
    install_detect(folder, workloads)
    for name, inputs in INPUTS.items():
        (folder / name).mkdir()
        (folder / name / "pipeline.toml").write_text(ECHO.format(inputs=inputs))
        (folder / name / "steps.py").write_text("def same(input, limit):\n    return input\n")
    with Server("--http-port", 0, "--pipelines", folder, *LIMITS) as server:
        yield server


@pytest.fixture(scope="module")
def cat(workloads):
    return workloads / "chelsea.jpg"


@pytest.fixture(scope="module")
def over_grpc(server):
    def detect(images, **attrs):
        with Client(server.address) as client:
            found = client.run("detect", {"Image": images}, attrs).detections()
        assert all(found)
        return [detections_json(each) for each in found]

    return detect


def run(server, target, *arguments, body=None, status=200):
    if body is not None:
        arguments = (*arguments, "--data-binary", "@-")
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
    got, reply = curl(f"{server.http_url}/v1/run/{target}", *arguments, stdin=body or b"")
    assert got == status, reply
    return reply


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "kind", [None, "", "image/png", "application/json", "multipart/form-data; boundary=none"]
)
def test_a_photo_works_under_any_content_type(server, cat, over_grpc, kind):
    header = [] if kind is None else ["-H", f"Content-Type: {kind}".strip()]
    reply = run(server, "detect?score_threshold=0.6", "--data-binary", f"@{cat}", *header)
    assert reply["detections"] == over_grpc(cat.read_bytes(), score_threshold=0.6)
    assert reply["outputs"]["Labels"]["data"] == ["cat"]
    assert list(reply["timings"]) == ["decode", "queue", "compute", "encode"]
    assert reply["step_timings"]["model"] > 0


def test_forms(server, cat, workloads, over_grpc):
    other = workloads / "astronaut.jpg"
    reply = run(server, "detect", "-F", f"Image=@{cat}", "-F", f"Image=@{other}")
    assert reply["detections"] == over_grpc([cat.read_bytes(), other.read_bytes()])
    assert run(server, "detect", "-F", f"file=@{cat}")["detections"] == reply["detections"][:1]
    assert run(server, "detect", "-F", f"f=@{cat}", "-F", "classes=dog")["detections"] == [[]]
    reply = run(server, "detect", "-F", f"a=@{cat}", "-F", f"b=@{cat}", status=400)
    assert "unknown field 'a'" in reply["error"]


def test_base64_images(server, cat, over_grpc):
    text, (found,) = base64.b64encode(cat.read_bytes()).decode(), over_grpc(cat.read_bytes())
    for body, count in [
        ({"inputs": {"Image": text}}, 1),
        ({"Image": [text, f"data:image/jpeg;base64,{text}"]}, 2),
        ({"Image": [{"dtype": "bytes", "data": [text]}, text.rstrip("=")]}, 2),
        (base64.encodebytes(cat.read_bytes()), 1),
    ]:
        assert run(server, "detect", body=body)["detections"] == [found] * count


def test_raw_frames(server, cat, over_grpc):
    frame = np.asarray(Image.open(cat).resize((180, 120)))[..., ::-1].copy()
    expected, target = over_grpc(frame, pixel_format="bgr"), "detect?pixel_format=bgr"
    header = ["-H", "Lodserve-Shape: 120,180,3"]
    assert run(server, target, *header, body=frame.tobytes())["detections"] == expected
    for body in (npy(frame), npy(np.asfortranarray(frame)), {"Image": frame.tolist()}):
        assert run(server, target, body=body)["detections"] == expected
    reply = run(server, target, *header, body=b"12", status=400)
    assert "takes 64800 bytes, but there are 2" in reply["error"]


def test_attributes_and_outputs(server, cat):
    def labels(query):
        reply = run(server, f"detect?{query}", "-H", "Lodserve-Outputs: Labels", "-d", photo)
        assert list(reply["outputs"]) == ["Labels"]
        return reply["outputs"]["Labels"]["data"]

    photo = base64.b64encode(cat.read_bytes()).decode()
    assert labels("classes=teddy+bear,hot%20dog") == []
    assert labels("classes=cat&classes=teddy%20bear") == labels("classes=15") == ["cat"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-d", '{"inputs": {"X": {"data": [1, 2, 3], "lod": [[0, 2, 3]]}}, "attrs": {"pooltype": "SUM"}}'],  # noqa: E501
        ["--json", '{"X": {"data": [1, 2, 3], "lod": [0, 2, 3]}, "pooltype": "SUM", "outputs": ["Out"]}'],  # noqa: E501
        ["-F", 'X={"data": [1, 2, 3], "lod": [[0, 2, 3]]}', "-F", "pooltype=SUM"],
    ],
)  # fmt: skip
def test_a_tensor_with_a_lod(server, arguments):
    reply = run(server, "sequence_pool", *arguments)
    assert reply["outputs"]["Out"] == {"dtype": "float32", "shape": [2], "lod": [], "data": [3, 3]}
    assert "detections" not in reply


@pytest.mark.parametrize(
    ("target", "arguments", "data", "lod"),
    [
        ("text", ["-d", "a=b & été"], ["a=b & été"], []),
        ("text", ["-d", '["a", "b"]'], ["a", "b"], []),
        ("text", ["--json", '"a"'], ["a"], []),
        ("text", ["-d", '{"inputs": "a"}'], ["a"], []),
        ("text", ["-F", "In=a", "-F", "In=", "-F", "In=é"], ["a", "", "é"], []),
        ("text", ["-d", "In=a+b", "--data-urlencode", "In=é&"], ["a b", "é&"], []),
        ("groups", ["-d", '{"In": [["a"], ["b", "c"]]}'], ["a", "b", "c"], [[0, 1, 3]]),
        ("groups", ["-d", '{"In": [["a"], ["b"]]}'], ["a", "b"], [[0, 1, 2]]),
        ("groups", ["-F", "In=a", "-F", "In=b"], ["a", "b"], [[0, 2]]),
        ("files", ["-d", "abc"], ["YWJj"], []),
        ("files", ["-d", "[1]", "-H", "Content-Type: application/octet-stream"], ["WzFd"], []),
        ("files", ["-d", '{"In": ["YWJj", ""]}'], ["YWJj", ""], []),
        ("numbers", ["-d", '{"In": [0.1, 2]}'], [0.1, 2], []),
        ("numbers", ["-d", "[NaN, -Infinity]"], ["NaN", "-Infinity"], []),
        ("numbers", ["-d", '{"dtype": "float32", "data": ["Infinity"]}'], ["Infinity"], []),
    ],
)
def test_what_a_pipeline_receives(server, target, arguments, data, lod):
    out = run(server, target, *arguments)["outputs"]["Out"]
    assert (out["data"], out["lod"]) == (data, lod)


def test_long_json_comes_back_as_it_went(server):
    data = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32)
    out = run(server, "numbers", body={"In": data.tolist()})["outputs"]["Out"]
    np.testing.assert_array_equal(np.float32(out["data"]), data)
    assert "--max-values" in run(server, "numbers", body=[0] * 500_001, status=413)["error"]
    assert (
        "--max-values"
        in run(server, "numbers", body=npy(np.ones(500_001, "u1")), status=413)["error"]
    )
    assert (
        server.metric("lodserve_requests_total", target="numbers", code="RESOURCE_EXHAUSTED") == 2
    )


@pytest.mark.parametrize(
    ("target", "body", "message"),
    [
        ("detect", {"Image": "/tmp/cat.jpg"}, "opens no path or URL"),
        ("detect", {"Image": "http://localhost/cat.jpg"}, "opens no path or URL"),
        ("detect", {"image": ""}, "did you mean 'Image'"),
        ("detect", npy(np.uint8(0)), "a frame must be"),
        ("detect", b"", "missing input Image"),
        ("detect?score=1", b"x", "unknown attribute 'score'"),
        ("detect?keep_top_k=x", b"x", "must be of type int"),
        ("detect?keep_top_k=1&keep_top_k=2", b"x", "keep_top_k is given twice"),
        ("detect?keep_top_k=1", {"attrs": {"keep_top_k": 2}}, "keep_top_k is given twice"),
        ("detect", {"attrs": [1]}, "attrs must map"),
        ("detect", {"outputs": "Out"}, "outputs must be a list"),
        ("matrix_nms", [1], "name each input (BBoxes, Scores"),
        ("numbers", b"[1, 2,]", "remove the comma"),
        ("numbers", [[1], [1, 2]], "rows differ in length"),
        ("numbers", b"\0\1", "takes JSON, a .npy file"),
        ("numbers", npy(np.ones(4))[:-1], "takes 32 bytes, but there are 31"),
        ("numbers", npy(np.array([None])), "must hold numbers"),
        ("text", b"\xff", "not UTF-8"),
        ("text", b"[laughs] no", "If it is plain text"),
    ],
    ids=range(19),
)
def test_mistakes_are_named(server, target, body, message):
    reply = run(server, target, body=body, status=400)
    assert message in reply["error"]


def test_empty_rows_count(server):
    body = {"In": {"dtype": "string", "shape": [10**9, 0], "data": []}}
    assert "--max-strings" in run(server, "groups", body=body, status=413)["error"]


def test_a_reply_that_is_too_long_counts_as_a_failure(server):
    successes = server.metric("lodserve_requests_total", target="files", code="OK")
    assert "--max-message-size" in run(server, "files", body=bytes(7 << 20), status=413)["error"]
    assert server.metric("lodserve_requests_total", target="files", code="OK") == successes
    assert server.metric("lodserve_requests_total", target="files", code="RESOURCE_EXHAUSTED") == 1


def test_a_form_that_is_cut_short(server):
    body = b'--b\r\nContent-Disposition: form-data; name="In"\r\n\r\nsome te'
    kind = "Content-Type: multipart/form-data; boundary=b"
    assert "ends before" in run(server, "text", "-H", kind, body=body, status=400)["error"]


def test_targets_and_status_are_what_the_commands_print(server):
    def printed(*words):
        result = CliRunner().invoke(main, [*words, "--json", "--address", server.address])
        return json.loads(result.stdout, parse_constant=str)

    assert curl(f"{server.http_url}/v1/targets") == (200, {"targets": printed("ops")})
    assert curl(f"{server.http_url}/v1/targets/text") == (200, printed("ops", "text"))
    assert curl(f"{server.http_url}/v1/targets/nosuch")[0] == 404
    assert "did you mean 'detect'" in run(server, "detct", body=b"x", status=404)["error"]
    status, expected = curl(f"{server.http_url}/v1/status")[1], printed("status")
    assert status.keys() == expected.keys()
    assert (status["pipelines"], status["targets"]) == (expected["pipelines"], expected["targets"])
