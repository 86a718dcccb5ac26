import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from lodserve import InvalidArgumentError, Tensor
from lodserve._messages import encode_request
from lodserve_proto import codec, wire
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.payload import from_raw
from lodserve_proto.v1.inference_pb2 import RunRequest
from support.golden import assert_same

TENSORS = [
    *(Tensor(np.arange(6).reshape(3, 2).astype(dtype), [[0, 2], [0, 0, 3]]) for dtype in NUMERIC),
    Tensor(np.float32(1.5)),
    Tensor(np.zeros((0, 4), np.int8), [[0]]),
    Tensor([b"", b"\xff\0"]),
    Tensor([["é", ""], ["日本", "x"]]),
    Tensor(np.arange(50_000)),
]


def decode(message):
    request, payloads = codec.parse_in_place(RunRequest, message, codec.INPUTS_FIELD)
    return codec.decode_tensors(request.inputs, payloads)


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_tensor_survives_as_raw_data_and_as_values(tensor):
    assert_same(decode(encode_request("op", {"X": tensor}, None, None))["X"], tensor)
    as_values = RunRequest(inputs=[codec.encode_as_values("X", tensor)]).SerializeToString()
    assert_same(decode(as_values)["X"], tensor)


@pytest.mark.parametrize("name_length", range(1, 18))
def test_large_tensors_are_aligned_views_of_the_message(name_length):
    inputs = {"X": [np.ones(70_001, np.uint8), np.arange(20_000.0)]}
    message = encode_request("n" * name_length, inputs, None, None)
    for got, want in zip(decode(message)["X"], inputs["X"], strict=True):
        np.testing.assert_array_equal(got.data, want)
        assert np.shares_memory(got.data, np.frombuffer(message, np.uint8))
        assert got.data.ctypes.data % 16 == 0


LARGE = encode_request("op", {"A": np.ones(70_000, np.uint8), "B": [1, 2]}, {"k": 1}, None)
HEADER_BYTES = st.integers(0, 60) | st.integers(len(LARGE) - 60, len(LARGE) - 1)


@given(st.lists(st.tuples(HEADER_BYTES, st.integers(0, 255)), max_size=3), st.binary(max_size=8))
def test_parsing_in_place_agrees_with_protobuf_on_damaged_messages(changes, tail):
    damaged = bytearray(LARGE + tail)
    for position, byte in changes:
        damaged[position] = byte
    try:
        want = RunRequest.FromString(bytes(damaged))
    except DecodeError:
        with pytest.raises(InvalidArgumentError):
            codec.parse_in_place(RunRequest, bytes(damaged), codec.INPUTS_FIELD)
        return
    got, payloads = codec.parse_in_place(RunRequest, bytes(damaged), codec.INPUTS_FIELD)
    for index, payload in payloads.items():
        got.inputs[index].raw_data = bytes(payload)
    assert got == want


@pytest.mark.parametrize("value", [True, -3, 0.5, "é", [False], [1, 2], [0.5], ["a"], []])
def test_an_attribute_keeps_its_type(value):
    assert repr(codec.decode_attribute(codec.encode_attribute(value))) == repr(value)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"\5\0\0\0abc", "runs past the end"),
        (b"\1\0", "runs past the end"),
        (b"\1\0\0\0ab", "1 bytes after"),
        (b"\1\0\0\0\xff", "not valid UTF-8"),
        (b"", "has 0 values"),
    ],
)
def test_broken_text_is_refused(raw, message):
    with pytest.raises(InvalidArgumentError, match=message):
        from_raw(raw, "string", (1,))


@pytest.mark.parametrize(
    "field", [b"\xaa\x80\x80\x80\x80\x00\x00", b"\x2a\x80\x80\x80\x80\x80\x00"]
)
def test_an_overlong_tag_or_size_is_left_to_protobuf(field):
    assert wire.detach_field(b"\x2a\x00", 5) == (b"", [slice(2, 2)])
    assert wire.detach_field(field, 5) == (field, [])
