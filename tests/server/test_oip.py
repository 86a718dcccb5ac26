"""The Open Inference Protocol on bare messages. tests/interop has Triton's own client."""

import grpc
import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_kernels.limits import Limits
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_proto.payload import from_raw, pack_text
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.regions import RegionAccess, Regions
from lodserve_server.calls.repeats import Repeats
from lodserve_server.settings import Settings
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange, StreamInferExchange
from lodserve_server.transports.oip import models
from lodserve_server.transports.oip.conventions import DATATYPES
from support.server import Server

SERVICE = "/inference.GRPCInferenceService/"
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
X = np.float32([1, 2, 3, 1, 1])
LOD = np.int64([0, 3, 5])
FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def request(model, arrays, attrs=None, **fields):
    parameters = {name: {FIELDS[type(value)]: value} for name, value in (attrs or {}).items()}
    message = pb.ModelInferRequest(model_name=model, parameters=parameters, **fields)
    for name, data in arrays.items():
        is_text = data.dtype == object
        datatype = "BYTES" if is_text else DATATYPES[data.dtype.name]
        message.inputs.add(name=name, datatype=datatype, shape=data.shape)
        message.raw_input_contents.append(pack_text(data) if is_text else data.tobytes())
    return message


def typed(datatype, model="transpose", name="X", shape=(2,), **contents):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    return request(model, {}, {"axis": 0} if model == "transpose" else {}, inputs=[tensor])


def softmax(attrs=None, **fields):
    return request("softmax", {"X": X}, attrs, **fields)


def changed(message, **fields):
    message.MergeFrom(pb.ModelInferRequest(**fields))
    return message


def infer(server, message):
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(SERVICE + "ModelInfer")(message.SerializeToString())
    response = pb.ModelInferResponse.FromString(reply)
    return {
        output.name: from_raw(raw, DTYPES[output.datatype], tuple(output.shape))
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool", [True, False]),
        ("INT8", "int", [-128, 127]),
        ("INT64", "int64", [-(2**63), 1]),
        ("UINT16", "uint", [0, 65535]),
        ("UINT64", "uint64", [0, 2**64 - 1]),
        ("FP32", "fp32", [0.5, -2]),
        ("FP64", "fp64", [0.1, 1e300]),
        ("BYTES", "bytes", [b"\xff\0", b""]),
    ],
)
def test_typed_contents_come_back_raw(server, datatype, field, values):
    out = infer(server, typed(datatype, **{f"{field}_contents": values}))["Out"]
    assert out.tolist() == values
    assert datatype == "BYTES" or out.dtype == DTYPES[datatype]


def test_list_items_go_by_their_numbers(server):
    arrays = {"X.1.lod.0": np.int32([0, 1, 2]), "X.1": X[:2] * 10, "X.0": X, "X.0.lod.0": LOD}
    got = infer(server, request("sequence_concat", arrays))
    assert got["Out"].tolist() == [1, 2, 3, 10, 1, 1, 20]
    assert got["Out.lod.0"].tolist() == [0, 4, 7]


@pytest.mark.parametrize("names", [["Indices"], ["Indices.lod.0"], ["Indices", "Indices.lod.0"]])
def test_a_requested_output_comes_with_its_lod(server, names):
    outputs = [{"name": name} for name in names]
    message = request("sequence_top_k", {"X": X, "X.lod.0": LOD}, {"k": "1"}, outputs=outputs)
    assert list(infer(server, message)) == ["Indices", "Indices.lod.0"]


@pytest.mark.parametrize("rows", [2, 5000])
def test_repeated_requests_get_their_own_answers(server, rows):
    for data in np.random.default_rng(0).normal(size=(4, rows, 8)).astype(np.float32):
        got = infer(server, request("softmax", {"X": data}))["Out"]
        np.testing.assert_array_equal(got, run("softmax", {"X": data})["Out"].data)


@pytest.mark.parametrize("kind", [InferExchange, StreamInferExchange])
def test_data_is_read_and_written_in_place_and_the_call_is_learned(kind):
    catalog = Catalog()
    repeats = Repeats(catalog)
    shared = RegionAccess(Regions(Settings()), "")
    message = request("softmax", {"X": np.ones((5000, 8), np.float32)}).SerializeToString()
    for _ in range(2):
        exchange = kind(message, catalog, Limits(), shared)
        call = Preparation(catalog.find(exchange.target_name()), exchange, Limits())
        repeats.learn(call)
    assert np.shares_memory(call.inputs["X"].data, np.frombuffer(message, np.uint8))
    assert np.shares_memory(call.args[0], np.frombuffer(exchange.reply.message, np.uint8))
    assert call.args[0].ctypes.data % 16 == 0
    assert repeats.find(kind(message, catalog, Limits(), shared))


def classes(count, name="Out"):
    return [{"name": name, "parameters": {"classification": {FIELDS[type(count)]: count}}}]


@pytest.mark.parametrize(
    ("data", "count", "expected"),
    [
        (np.float32([1.5, 3.25, 0.5, 2]), 2, [b"3.250000:1", b"2.000000:3"]),
        (np.float16([[1, 2], [4, 3]]), 1, [[b"2.000000:1"], [b"4.000000:0"]]),
        (np.float64([[1, 1 + 1e-12]]), 1, [[b"1.000000:1"]]),
        (np.uint8([[[7], [200]]]), 9, [[b"200:1", b"7:0"]]),
        (np.int64([2**40, 2**40 + 1]), 1, [b"1099511627777:1"]),
        (np.zeros((0, 3), np.float32), 2, []),
    ],
)
def test_classification_gives_the_best_of_each_row(server, data, count, expected):
    attrs = {"axis": ",".join(map(str, range(data.ndim)))}
    for _ in range(4):  # A repeated request must not skip the classification.
        found = infer(server, request("transpose", {"X": data}, attrs, outputs=classes(count)))
        assert found["Out"].tolist() == expected


def test_offsets_may_be_a_column_and_an_operators_texts_keep_theirs(server):
    out = infer(server, request("sequence_pool", {"X": X, "X.lod.0": LOD[:, None]}))
    assert out["Out"].ravel().tolist() == [2, 1]
    column = np.array([[b"a"], [b"b"]], object)
    out = infer(server, request("transpose", {"X": column}, {"axis": "1,0"}))
    assert out["Out"].tolist() == [[b"a", b"b"]]


MISTAKES = {
    "softmax: unknown version '2'": softmax(model_version="2"),
    "unknown attribute 'axes'; did you mean 'axis'": softmax({"axes": 0}),
    "attribute axis = 'last', but must be of type int": softmax({"axis": "last"}),
    "attribute axis = 0.5, but must be of type int": softmax({"axis": 0.5}),
    "wider than 64 bits": softmax({"axis": "9" * 30}),
    "none of its value fields": changed(softmax(), parameters={"axis": {}}),
    "unknown output 'Y'": softmax(outputs=[{"name": "Y"}]),
    "does not give the output Out.lod.0": softmax(outputs=[{"name": "Out.lod.0"}]),
    "Out: classification = -1, but must be a count": softmax(outputs=classes(-1)),
    "classification = '2', but must be a count": softmax(outputs=classes("2")),
    "classification is not for a LoD level": softmax(outputs=classes(1, "Out.lod.0")),
    "Out: classification needs numbers, not bool": changed(
        typed("BOOL", bool_contents=[True, False]), outputs=classes(1)
    ),
    "has 2 entries, but must have one for each input": changed(softmax(), raw_input_contents=[b""]),
    "input X is given twice": changed(softmax(), inputs=[{"name": "X"}], raw_input_contents=[b""]),
    "X: the data has 3 bytes": changed(typed("FP32"), raw_input_contents=[b"abc"]),
    "X: both raw": changed(typed("INT8", int_contents=[1, 2]), raw_input_contents=[b"ab"]),
    "X: unknown datatype 'BF16'": typed("BF16"),
    "X: holds 128, which is out of range for int8": typed("INT8", int_contents=[1, 128]),
    "is in fp64_contents, but FP32 needs": typed("FP32", fp64_contents=[1, 2]),
    "there is no data, but FP16 needs raw_input_contents": typed("FP16"),
    "negative dimension": typed("FP32", shape=[-1]),
    "is named like X.lod.0": request("softmax", {"X": X, "X.lod": LOD}),
    "X.lod.0 is given without X": request("softmax", {"X.lod.0": LOD}),
    "X.lod.1 is given without X.lod.0": request("softmax", {"X": X, "X.lod.1": LOD}),
    "X: LoD level 0 ends at 3": request("softmax", {"X": X, "X.lod.0": LOD[:2]}),
    "must be a flat list of integers": request("softmax", {"X": X, "X.lod.0": X}),
    "X is not a list": request("softmax", {"X.0": X}),
    "X.2 is given without X.1": request("sequence_concat", {"X.0": X, "X.2": X}),
    "both X and X.0": request("sequence_concat", {"X": X, "X.0": X}),
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named(server, text):
    with pytest.raises(grpc.RpcError) as raised:
        infer(server, MISTAKES[text])
    assert raised.value.code().name == ("NOT_FOUND" if "version" in text else "INVALID_ARGUMENT")
    assert text in raised.value.details()


def test_a_stream_outlives_garbage_and_names_the_failed_request(server):
    messages = [b"\xff", softmax({"axis": 9}, id="bad"), softmax(id="good")]
    raw = [each if isinstance(each, bytes) else each.SerializeToString() for each in messages]
    with grpc.insecure_channel(server.address) as channel:
        replies = channel.stream_stream(SERVICE + "ModelStreamInfer")(iter(raw))
        garbage, bad, good = map(pb.ModelStreamInferResponse.FromString, replies)
    assert "not a valid ModelInferRequest" in garbage.error_message
    assert (bad.infer_response.id, "axis" in bad.error_message) == ("bad", True)
    assert (good.infer_response.id, good.error_message) == ("good", "")


def test_pipelines_take_text_and_a_broken_one_is_listed(tmp_path):
    echo = """format = 1
    inputs.Text = "string"
    steps.turn = { op = "transpose", X = "Text", axis = [0] }
    outputs.Out = "turn.Out"
    """
    for name, text in {"echo": echo, "broken": "format = 1"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "pipeline.toml").write_text(text)
    with Server("--pipelines", tmp_path) as server:
        words = np.array(["é".encode(), b""], object)
        assert infer(server, request("echo", {"Text": words}))["Out"].tolist() == words.tolist()
        column = request("echo", {"Text": words[:, None]})
        assert infer(server, column)["Out"].tolist() == words.tolist()
        with pytest.raises(grpc.RpcError, match="Text: element 1 is not valid UTF-8"):
            infer(server, typed("BYTES", "echo", "Text", bytes_contents=[b"a", b"\xff"]))
        with grpc.insecure_channel(server.address) as channel:
            reply = channel.unary_unary(SERVICE + "RepositoryIndex")(b"")
    models = {each.name: each for each in pb.RepositoryIndexResponse.FromString(reply).models}
    assert (models["echo"].state, models["broken"].state) == ("READY", "UNAVAILABLE")
    assert "[inputs] is missing" in models["broken"].reason


def test_crop_boxes_lists_the_levels_that_its_first_release_did():
    listed = models.metadata(Catalog().find("crop_boxes"))
    assert [(each.name, len(each.shape)) for each in (*listed.inputs, *listed.outputs)] == [
        *[("Image", 2), ("Boxes", 2), ("Boxes.lod.0", 1)],
        *[("Out", 3), ("Out.lod.0", 1), ("Out.lod.1", 1)],
    ]
