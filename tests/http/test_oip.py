"""The Open Inference Protocol's REST form on bare requests. tests/interop has others' clients."""

import ast
import base64
import gzip
import io
import json
import os
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest
from onnx import helper, load_from_string
from PIL import Image

from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_proto.payload import pack_text
from support.pipelines import scaling_model, write_pipeline
from support.server import Server
from support.ultralytics import METADATA, init

LENGTH = "Inference-Header-Content-Length"
COUNT = """
def count(x, state):
    state["calls"] = state.get("calls", 0) + 1
    return x.data * state["calls"]
"""
PIPELINES = {
    "echo": """
        inputs.Text = "string"
        steps.turn = { op = "transpose", X = "Text", axis = [0] }
        outputs.Out = "turn"
    """,
    "size": """
        inputs.Image = "image"
        steps.prepare = { op = "prepare_image", Image = "Image", size = [1, 1] }
        outputs.Out = "prepare"
    """,
    "named": """
        inputs.X = { type = "float32", shape = [-1, 3] }
        steps.soft = { op = "softmax", X = "X" }
        steps.best = { op = "top_k", X = "soft", k = 2 }
        steps.names = { labels = "labels.txt", input = "best.Indices" }
        outputs = { Scores = "soft", Best = "best.Out", Labels = "names" }
    """,
    "count": """
        inputs.X = "float32"
        steps.count = { python = "count.py:count", inputs = { x = "X" }, state = true }
        outputs.Out = "count"
    """,
    "broken": "",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("oip")
    for name, text in PIPELINES.items():
        write_pipeline(
            root / "pipelines" / name, text, labels_txt="ant\nbee\ncat\n", count_py=COUNT
        )
    model = load_from_string(scaling_model(2))
    helper.set_model_props(model, {key: str(value) for key, value in METADATA.items()})
    (root / "yolo.onnx").write_bytes(model.SerializeToString())
    init(root / "yolo.onnx", root / "pipelines/yolo", "--raw")
    flags = "--http-port", 0, "--pipelines", root / "pipelines", "--shared-memory"
    with Server(*flags, "--max-tensors", 8) as server:
        yield server


def fetch(server, path, body=None, headers=()):
    body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{server.http_url}/v2{path}", body, dict(headers))
    try:
        reply = urllib.request.urlopen(request)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.headers, reply.read()


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def get(server, path, body=None):
    status, _, text = fetch(server, path, body)
    assert status == 200, text
    return strict(text)


def tensor(data, datatype="FP32", name="X", shape=None, **parameters):
    shape = np.shape(data) if shape is None else shape
    declared = {"name": name, "datatype": datatype, "shape": shape}
    return declared | {"data": data, "parameters": parameters}


def infer(server, model, *inputs, **fields):
    reply = get(server, f"/models/{model}/infer", {"inputs": inputs, **fields})
    return {each["name"]: each.get("data") for each in reply["outputs"]}


def binary(name, datatype, shape, raw):
    return tensor(None, datatype, name, shape, binary_data_size=len(raw)), raw


def infer_binary(server, model, *inputs, **fields):
    """Returns each output's raw bytes, or its list if the JSON holds it."""
    text = json.dumps({"inputs": [each for each, _ in inputs], **fields}).encode()
    body = b"".join([text, *(raw for _, raw in inputs)])
    status, headers, reply = fetch(server, f"/models/{model}/infer", body, {LENGTH: len(text)})
    assert status == 200, reply
    rest = io.BytesIO(reply)
    outputs = {
        each["name"]: each["data"]
        if "data" in each
        else rest.read(each["parameters"]["binary_data_size"])
        for each in strict(rest.read(int(headers.get(LENGTH, -1))))["outputs"]
    }
    assert not rest.read()
    return outputs


def test_a_reply_has_the_protocols_fields(server):
    inputs = [tensor([[1], [2], [3]]), tensor([[0], [2], [3]], "INT64", "X.lod.0")]
    request = {"id": "é1", "inputs": inputs, "parameters": {"pooltype": "SUM", "headers": None}}
    assert get(server, "/models/sequence_pool/versions/1/infer", request) == {
        "model_name": "sequence_pool",
        "model_version": "1",
        "id": "é1",
        "parameters": {"lodserve_version": get(server, "")["version"]},
        "outputs": [{"name": "Out", "datatype": "FP32", "shape": [2, 1], "data": [3, 3]}],
    }


@pytest.mark.parametrize(
    ("datatype", "values"),
    [
        ("BOOL", [True, False]),
        ("INT8", [-128, 127]),
        ("UINT64", [0, 2**64 - 1]),
        ("FP16", [0.5, "-Infinity"]),
        ("FP32", ["NaN", "Infinity"]),
        ("FP64", [0.1, 1e300]),
        ("BYTES", ["é\0", ""]),
    ],
)
@pytest.mark.parametrize("rows", [1, 20_000])
def test_json_data_comes_back_whether_flat_or_nested(server, datatype, values, rows):
    for data in (values * rows, [values] * rows):
        given = tensor(data, datatype, shape=[rows, 2])
        out = infer(server, "transpose", given, parameters={"axis": [0, 1]})
        assert out == {"Out": values * rows}


def test_each_output_chooses_json_or_binary(server):
    x, lod = np.float16([1, 2, 3]), np.int64([0, 2, 3])
    inputs = binary("X", "FP16", [3], x.tobytes()), binary("X.lod.0", "INT64", [3], lod.tobytes())
    raw = {"Y": np.float16([2, 1, 3]).tobytes(), "Y.lod.0": lod.tobytes()}
    listed = {"Y": [2, 1, 3], "Y.lod.0": [0, 2, 3]}

    def call(default, **chosen):
        outputs = [{"name": n, "parameters": {"binary_data": b}} for n, b in chosen.items()]
        parameters = {"binary_data_output": default}
        return infer_binary(
            server, "sequence_reverse", *inputs, outputs=outputs, parameters=parameters
        )

    assert call(False) == call(True, Y=False) == listed
    assert call(True) == call(False, Y=True) == raw
    assert call(True, **{"Y.lod.0": False}) == raw | {"Y.lod.0": [0, 2, 3]}


def test_a_binary_output_may_be_unaligned(server):
    x = binary("X", "FP32", [3], np.float32([1, 3, 2]).tobytes())
    out = infer_binary(server, "top_k", x, parameters={"k": 1, "binary_data_output": True})
    assert out == {"Out": np.float32([3]).tobytes(), "Indices": np.int64([1]).tobytes()}


def test_sequence_id_names_a_session(server):
    def count(**parameters):
        return infer(server, "count", tensor([1]), parameters=parameters)["Out"][0]

    assert [count(sequence_id=name) for name in (7, "other", "7")] == [1, 1, 2]
    assert count(sequence_id=7, sequence_start=True) == 1


def test_equal_bodies_to_other_models_get_their_own_answers(server):
    x, wish = binary("X", "FP32", [1], bytes(4)), {"binary_data_output": True}
    for model, result in [("softmax", 1)] * 4 + [("sigmoid", 0.5)]:
        assert (
            infer_binary(server, model, x, parameters=wish)["Out"] == np.float32(result).tobytes()
        )


def test_texts_may_be_a_column_or_base64(server):
    assert infer(server, "echo", tensor([["a"], ["é"]], "BYTES", "Text")) == {"Out": ["a", "é"]}
    marked = tensor(["w6k="], "BYTES", "Text", content_type="base64")
    assert infer(server, "echo", marked) == {"Out": ["é"]}
    outputs = [{"name": "Out", "parameters": {"content_type": "base64"}}]
    marked = tensor(["/w=="], "BYTES", content_type="base64")
    out = infer(server, "transpose", marked, outputs=outputs, parameters={"axis": 0})
    assert out == {"Out": ["/w=="]}


def test_an_image_is_binary_or_base64_in_both_forms(server):
    Image.new("RGB", (2, 2), (255, 0, 255)).save(file := io.BytesIO(), "PNG")
    packed = pack_text(np.array([file.getvalue()], object))
    expected = infer_binary(server, "size", binary("Image", "BYTES", [1], packed))
    assert expected == {"Out": [1, 0, 1]}
    text = base64.encodebytes(file.getvalue())
    for data in ([text.decode()], [[text.decode()]]):
        assert infer(server, "size", tensor(data, "BYTES", "Image")) == expected

    marked = {"content_type": {"string_param": "base64"}}
    image = {"name": "Image", "datatype": "BYTES", "shape": [1, 1], "parameters": marked}
    request = pb.ModelInferRequest(
        model_name="size", inputs=[image | {"contents": {"bytes_contents": [text]}}]
    )
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(f"/{oip.SERVICE}/ModelInfer")(request.SerializeToString())
    [raw] = pb.ModelInferResponse.FromString(reply).raw_output_contents
    assert np.frombuffer(raw, np.float32).tolist() == [1, 0, 1]


def test_classification_has_labels_only_for_scores_by_class(server):
    outputs = [{"name": name, "parameters": {"classification": 1}} for name in ("Scores", "Best")]
    out = infer(server, "named", tensor([[0, 0, 99], [0, 99, 0]]), outputs=outputs)
    assert out == {"Scores": ["1.000000:2:cat", "1.000000:1:bee"], "Best": ["1.000000:0"] * 2}


def test_a_reply_is_compressed_only_on_request(server):
    path, request = "/models/softmax/infer", {"inputs": [tensor([0] * 1024)]}
    _, headers, plain = fetch(server, path, request, {"Accept-Encoding": "gzip, deflate"})
    assert "Content-Encoding" not in headers
    _, headers, packed = fetch(server, path, request, {"Accept-Encoding": "gzip"})
    assert (headers["Content-Encoding"], gzip.decompress(packed)) == ("gzip", plain)


def test_tensors_may_lie_in_shared_memory(server):
    file = Path(f"/dev/shm/lodserve-test-rest-{os.getpid()}")
    file.write_bytes(bytes(16))
    try:
        region = "/systemsharedmemory/region/r"
        get(server, f"{region}/register", {"key": file.name, "byte_size": 16})
        assert get(server, f"{region}/status") == [
            {"name": "r", "key": file.name, "offset": 0, "byte_size": 16}
        ]
        place = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
        outputs = [{"name": "Out", "parameters": place | {"shared_memory_offset": 8}}]
        out = infer(server, "softmax", tensor(None, shape=[2], **place), outputs=outputs)
        assert out == {"Out": None}
        assert np.fromfile(file, np.float32).tolist() == [0, 0, 0.5, 0.5]
        assert fetch(server, f"{region}/register", {"key": "k", "byte_size": -1})[0] == 400
        get(server, f"{region}/unregister", b"")
        assert get(server, "/systemsharedmemory/status") == []
    finally:
        file.unlink()


def test_health_metadata_and_lists(server):
    assert get(server, "/health/live") == {"live": True}
    assert get(server, "/health/ready") == {"ready": True}
    assert get(server, "/models/echo/versions/1/ready") == {"name": "echo", "ready": True}
    for path in ("nosuch/ready", "echo/versions/2/ready", "nosuch", "%FF/config", "nosuch/stats"):
        assert fetch(server, f"/models/{path}")[0] == 404
    status, _, why = fetch(server, "/models/broken/ready")
    assert (status >= 400, b"failed to load" in why) == (True, True)
    assert {"binary_tensor_data", "classification"} <= set(get(server, "")["extensions"])
    assert get(server, "/models/named")["inputs"] == [
        {"name": "X", "datatype": "FP32", "shape": [-1, 3]}
    ]
    names = get(server, "/models")["models"]
    assert {"echo", "softmax"} <= set(names)
    assert [each["name"] for each in get(server, "/repository/index", {"ready": True})] == names
    assert [each["name"] for each in get(server, "/models/stats")["model_stats"]] == names
    states = {each["name"]: each["state"] for each in get(server, "/repository/index", b"")}
    assert states["broken"] == "UNAVAILABLE"


def test_only_a_bare_model_has_its_exports_metadata(server):
    config = get(server, "/models/yolo/config")
    assert config["max_batch_size"] == 0
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 2]}]
    metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
    assert ast.literal_eval(metadata["names"]) == METADATA["names"]
    assert get(server, "/models/named/config")["parameters"] == {}


X = tensor([1, 2])
MISTAKES = {
    "not valid JSON": b"{",
    "expected an object with the field id": [],
    "the field inputs is missing": {},
    "id = 7, but must be a string": {"id": 7, "inputs": [X]},
    "inputs[0]: the field name is missing": {"inputs": [{}]},
    "outputs[0]: expected an object": {"inputs": [X], "outputs": ["Out"]},
    "X: the field shape is missing": {"inputs": [X | {"shape": None}]},
    "X: shape = [2.0], but must hold integers": {"inputs": [X | {"shape": [2.0]}]},
    "X: shape [3] does not fit": {"inputs": [X | {"shape": [3]}]},
    "X: unknown datatype 'BF16'": {"inputs": [X | {"datatype": "BF16"}]},
    "X: holds 0.5, which is not of dtype int32": {"inputs": [tensor([0.5], "INT32")]},
    "X: holds None": {"inputs": [tensor([None])]},
    "X: give exactly one of data": {"inputs": [X | {"data": None}]},
    "X: binary_data_size = 8, but 0 bytes": {"inputs": [tensor(None, binary_data_size=8)]},
    "X: '?' is not base64": {"inputs": [tensor(["?"], "BYTES", content_type="base64")]},
    "attribute axis holds {}": {"inputs": [X], "parameters": {"axis": {}}},
    "unknown attribute 'axes'": {"inputs": [X], "parameters": {"axes": 0}},
    "binary_data_output = 1": {"inputs": [X], "parameters": {"binary_data_output": 1}},
    "Out: element 0 is not valid UTF-8, so JSON cannot hold it": {
        "inputs": [tensor(["/w=="], "BYTES", content_type="base64")],
        "parameters": {"axis": 0},
    },
    "--max-tensors": {"inputs": [X] * 9},
    "--max-header-size": {"inputs": [X], "parameters": {"axis": "0," * 2**20}},
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named(server, text):
    status, _, reply = fetch(server, "/models/transpose/infer", MISTAKES[text])
    assert text in strict(reply)["error"]
    assert status == (413 if text.startswith("--") else 400)


@pytest.mark.parametrize(
    ("length", "text"),
    [("0", "/v1/run/NAME"), ("-1", "must be the size"), ("99", "must be"), ("13", "3 bytes that")],
)
def test_a_wrong_length_of_the_json_is_named(server, length, text):
    status, _, reply = fetch(server, "/models/softmax/infer", b'{"inputs":[]}abc', {LENGTH: length})
    assert (status, text in strict(reply)["error"]) == (400, True)
