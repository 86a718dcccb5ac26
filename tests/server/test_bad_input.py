"""Every refusal names its cause. The `server` fixture checks that the server carried on."""

import grpc
import numpy as np
import pytest

import lodserve
import lodserve_kernels
from lodserve import Tensor
from lodserve_proto.v1.inference_pb2 import RunRequest, RunResponse

NMS = {"score_threshold": 0.1, "nms_top_k": 10, "keep_top_k": 10}
BOXES = {"BBoxes": np.zeros((1, 3, 4)), "Scores": np.zeros((1, 2, 3))}


@pytest.fixture(scope="module")
def raw_run(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel.unary_unary("/lodserve.v1.InferenceService/Run")


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("sequence_softmax", {"X": [1.0]}, {}, "X has no LoD"),
        ("softmax", {}, {}, "missing input X"),
        ("softmax", {"x": [1.0]}, {}, "unknown input 'x'; did you mean 'X'?"),
        ("softmax", {"X": [1.0]}, {"axes": 0}, "unknown attribute 'axes'; did you mean 'axis'?"),
        ("softmax", {"X": [1.0]}, {"axis": 0.5}, "axis = 0.5, but must be of type int"),
        ("softmax", {"X": [1.0]}, {"axis": True}, "axis = True, but must be of type int"),
        ("softmax", {"X": [1.0]}, {"axis": [0]}, "axis = [0], but must be of type int"),
        ("softmax", {"X": [1.0]}, {"axis": 2**64}, "wider than 64 bits"),
        ("softmax", {"X": [1.0]}, {"axis": {}}, "axis holds {}"),
        ("softmax", {"X": "text"}, {}, "X has dtype string, but must be float32"),
        ("softmax", {"X": [True]}, {}, "X has dtype bool, but must be float32"),
        ("softmax", {"X": [1e300]}, {}, "X holds 1e+300, which is out of range for float32"),
        ("softmax", {"X": 1.0}, {}, "X has rank 0 (shape []), but must have rank 1 to 6"),
        ("softmax", {"X": [Tensor([1.0])] * 2}, {}, "X takes one tensor, but got a list of 2"),
        ("softmax", {"X": [[1.0], []]}, {}, "input X: the rows differ in length"),
        ("softmax", [1.0], {}, "inputs must map slot names to tensors"),
        ("crop", {"X": [1], "Offsets": [0.0]}, {"shape": [1]}, "Offsets has dtype float64"),
        (
            "matrix_nms",
            BOXES,
            {"nms_top_k": 1},
            "attribute score_threshold (float), attribute keep",
        ),
        ("matrix_nms", BOXES, {**NMS, "post_threshold": np.nan}, "must be a number"),
        ("matrix_nms", {**BOXES, "Scores": np.zeros((2, 2, 3))}, NMS, "Scores"),
    ],
)
def test_a_bad_call_is_refused_alike_remotely_and_in_process(client, name, inputs, attrs, message):
    messages = set()
    for run in (client.run, lodserve_kernels.run):
        with pytest.raises(lodserve.InvalidArgumentError, match=f"^{name}: ") as refusal:
            run(name, inputs, attrs)
        messages.add(str(refusal.value))
    (only,) = messages
    assert message in only


def test_unknown_targets_and_outputs_get_a_suggestion(client):
    with pytest.raises(lodserve.NotFoundError, match="'sofmax'; did you mean 'softmax'"):
        client.run("sofmax", {"X": [1.0]})
    with pytest.raises(lodserve.NotFoundError, match=r"^unknown target 'x+\.\.\.x+\\n'"):
        client.run("x" * 100_000 + "\n", {})
    with pytest.raises(lodserve.InvalidArgumentError, match="unknown output 'out'; did you mean"):
        client.run("softmax", {"X": [1.0]}, outputs=["out"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_data": bytes(19)}, "X: the data has 19 bytes, but float32 of shape [5] takes 20"),
        ({"shape": [-5]}, "shape [-5] has a negative dimension"),
        ({"shape": [2**62, 2**62]}, "overflows"),
        ({"shape": [0, 2**62, 4], "raw_data": b""}, "overflows"),
        ({"dtype": 0}, "not a valid DataType"),
        ({"dtype": 77}, "dtype is 77"),
        ({"lod": [{"offsets": [3, 2]}]}, "look like lengths"),
        ({"lod": [{"offsets": [0, 9]}]}, "ends at 9"),
        ({"lod": [{"offsets": [0, -(2**63), 5]}]}, "must never decrease"),
        ({"lod": [{}]}, "level 0 is empty"),
        ({"float_values": [1] * 5}, "both raw_data and float_values"),
        ({"raw_data": b"", "float_values": [1]}, "has 1 values, but shape [5] takes 5"),
        ({"raw_data": b"", "int_values": [1] * 5}, "needs raw_data or float_values"),
        ({"raw_data": b"", "dtype": "DATA_TYPE_INT8", "int_values": [300] * 5}, "out of range"),
    ],
)
def test_a_broken_tensor_is_refused(raw_run, fields, message):
    sound = {"name": "X", "dtype": "DATA_TYPE_FLOAT32", "shape": [5], "raw_data": bytes(20)}
    with pytest.raises(grpc.RpcError) as refusal:
        raw_run(RunRequest(target="sequence_softmax", inputs=[sound | fields]).SerializeToString())
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith("sequence_softmax: X: ")
    assert message in refusal.value.details()


@pytest.mark.parametrize(
    ("request_bytes", "message"),
    [
        (b"\xff" * 9, "not a valid RunRequest"),
        (b"\x12\xff\xff\x7f" + bytes(100_000), "not a valid RunRequest"),
        (RunRequest(target="softmax", attrs={"axis": {}}).SerializeToString(), "attribute axis"),
    ],
    ids=["garbage", "truncated", "empty attribute"],
)
def test_a_broken_message_is_refused(raw_run, request_bytes, message):
    with pytest.raises(grpc.RpcError) as refusal:
        raw_run(request_bytes)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in refusal.value.details()


def test_plain_protobuf_clients_can_use_value_lists_and_unaligned_data(raw_run):
    tensor = {"name": "X", "dtype": "DATA_TYPE_FLOAT32", "shape": [2]}
    request = RunRequest(
        target="softmax", inputs=[tensor | {"float_values": [3, 3]}], value_lists=True
    )
    reply = RunResponse.FromString(raw_run(request.SerializeToString()))
    assert reply.outputs[0].float_values == [0.5, 0.5]
    assert reply.timings.compute_seconds > 0

    raw = np.zeros(2**16, np.float32).tobytes()
    request = RunRequest(target="softmax", inputs=[tensor | {"shape": [2**16], "raw_data": raw}])
    assert request.SerializeToString().index(raw) % 4
    reply = RunResponse.FromString(raw_run(request.SerializeToString()))
    assert set(np.frombuffer(reply.outputs[0].raw_data, np.float32)) == {2**-16}


def test_a_kernel_refuses_an_index_in_a_repeated_call(client):
    x = np.float32([[[1], [2]]])
    for _ in range(4):
        assert client.run("gather_rows", {"X": x, "Index": np.int32([1])})["Out"].data == 2
    with pytest.raises(
        lodserve.InvalidArgumentError, match=r"^gather_rows: Index\[0\] = 2, but must be"
    ):
        client.run("gather_rows", {"X": x, "Index": np.int32([2])})
