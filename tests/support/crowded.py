"""Requests made of very many tiny things, written directly: protobuf would take too long."""

import numpy as np

from lodserve_proto.oip.oip_pb2 import ModelInferRequest
from lodserve_proto.v1.inference_pb2 import RunRequest
from lodserve_proto.wire import field_prefix

INT64_MASK = {"out_dtype": {"int_value": 3}}


def field(number, content=b""):
    return field_prefix(number, len(content)) + content


def run_request(target, rest=b"", **fields):
    return RunRequest(target=target, **fields).SerializeToString() + rest


def run_tensor(target, dtype, shape, rest, **fields):
    """A request whose input X ends with the fields in `rest`."""
    request = RunRequest(inputs=[{"name": "X", "dtype": f"DATA_TYPE_{dtype}", "shape": shape}])
    return run_request(target, field(2, request.inputs[0].SerializeToString() + rest), **fields)


def infer_request(target, rest=b"", **fields):
    return ModelInferRequest(model_name=target, id="7", **fields).SerializeToString() + rest


def infer_tensor(target, datatype, shape, rest=b"", raw=None):
    tensor = ModelInferRequest.InferInputTensor(name="X", datatype=datatype, shape=shape)
    entry = b"" if raw is None else field(7, raw)
    return infer_request(target, field(5, tensor.SerializeToString() + rest) + entry)


def _attribute(content):
    return field(3, field(1, b"axis") + field(2, content))


def _infer_lod(count):
    level = {"name": "X.lod.0", "datatype": "INT8", "shape": [count]}
    inputs = [{"name": "X", "datatype": "FP32", "shape": [0]}, level]
    return infer_request("sigmoid", inputs=inputs, raw_input_contents=[b"", bytes(count)])


def packed_strings(count):
    return np.zeros(count, "<u4").tobytes()


# For each: the flag that refuses it, and a message of about `n` bytes.
RUN = {
    "empty tensors": ("tensors", lambda n: run_request("sigmoid", field(2) * (n // 2))),
    "requested outputs": ("tensors", lambda n: run_request("sigmoid", field(4) * (n // 2))),
    "attributes": ("header-size", lambda n: run_request("sigmoid", field(3) * (n // 2))),
    "attribute values": (
        "header-size",
        lambda n: run_request("sigmoid", _attribute(field(6, field(1, bytes(n))))),
    ),
    "unknown fields": ("header-size", lambda n: run_request("sigmoid", b"\x70\0" * (n // 2))),
    "empty raw data": (
        "header-size",
        lambda n: run_tensor("sigmoid", "FLOAT32", [0], field(5) * (n // 2)),
    ),
    "shape entries": ("rank", lambda n: run_tensor("sigmoid", "FLOAT32", [], field(3, bytes(n)))),
    "LoD levels": (
        "lod-depth",
        lambda n: run_tensor("sigmoid", "FLOAT32", [0], field(4) * (n // 2)),
    ),
    "LoD offsets": (
        "values",
        lambda n: run_tensor("sigmoid", "FLOAT32", [0], field(4, field(1, bytes(n)))),
    ),
    "varints": ("values", lambda n: run_tensor("sigmoid", "INT64", [n], field(7, bytes(n)))),
    "unpacked varints": (
        "values",
        lambda n: run_tensor("sigmoid", "INT64", [n // 2], b"\x38\0" * (n // 2)),
    ),
    "listed strings": (
        "strings",
        lambda n: run_tensor("sigmoid", "STRING", [n // 2], field(12) * (n // 2)),
    ),
    "packed strings": (
        "strings",
        lambda n: run_tensor("sigmoid", "STRING", [n // 4], field(5, packed_strings(n // 4))),
    ),
    "narrow lengths": (
        "values",
        lambda n: run_tensor("sequence_mask", "INT8", [n], field(5, bytes(n)), attrs=INT64_MASK),
    ),
}
INFER = {
    "empty tensors": ("tensors", lambda n: infer_request("sigmoid", field(5) * (n // 2))),
    "requested outputs": ("tensors", lambda n: infer_request("sigmoid", field(6) * (n // 2))),
    "raw entries": ("tensors", lambda n: infer_request("sigmoid", field(7) * (n // 2))),
    "attributes": ("header-size", lambda n: infer_request("sigmoid", field(4) * (n // 2))),
    "attribute values": (
        "header-size",
        lambda n: infer_request("crop", parameters={"shape": {"string_param": "1," * (n // 2)}}),
    ),
    "shape entries": ("rank", lambda n: infer_tensor("sigmoid", "FP32", [], field(3, bytes(n)))),
    "LoD offsets": ("values", _infer_lod),
    "varints": (
        "values",
        lambda n: infer_tensor("sigmoid", "INT64", [n], field(5, field(3, bytes(n)))),
    ),
    "listed strings": (
        "strings",
        lambda n: infer_tensor("sigmoid", "BYTES", [n // 2], field(5, field(8) * (n // 2))),
    ),
    "packed strings": (
        "strings",
        lambda n: infer_tensor("sigmoid", "BYTES", [n // 4], raw=packed_strings(n // 4)),
    ),
}
