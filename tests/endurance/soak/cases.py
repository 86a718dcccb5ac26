"""Requests, encoded once, and the answers that they must get."""

from typing import NamedTuple

import numpy as np

import lodserve_kernels
from lodserve import Tensor
from lodserve._messages import encode_request
from lodserve_proto import codec, oip
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1 import inference_pb2
from lodserve_server.transports.oip.conventions import DATATYPES
from support.oip import flattened
from support.pipelines import scaling_model, write_pipeline
from support.rest import binary_outputs, binary_request

UNKNOWN = "(unknown)"
MAX_MESSAGE_SIZE = 2 << 20
FACTORS = (2, 3, 5)  # Of the versions that a pipeline goes through.

# Calls that may be given up go to targets of their own, so that the others' counts stay exact.
STEADY_PIPELINE, FICKLE_PIPELINE = PIPELINES = "scale", "scale_fickle"

_SHAPES, _DATA_SETS = 16, 4


class Case(NamedTuple):
    target: str  # As the metrics name it.
    request: object
    code: str = "OK"
    outputs: tuple = ()  # Each answer that is right: a pipeline has one for each version.
    words: str = ""  # A part of the error's message.


class Answer(NamedTuple):
    code: str | None  # None for an error that comes without one.
    outputs: dict | None = None
    message: str = ""


class Native:
    service, unary, stream = codec.SERVICE, "Run", "RunStream"

    def encode(self, target, inputs, attrs):
        return encode_request(target, inputs, attrs, None)

    def decode(self, reply):
        return self.decode_frame(reply)

    def decode_frame(self, reply):
        message = inference_pb2.RunStreamResponse.FromString(reply)
        if message.dropped:
            return Answer("DROPPED")
        if message.HasField("error"):
            return Answer(message.error.code, message=message.error.message)
        outputs = {}
        for tensor in message.outputs:
            outputs[tensor.name] = (tensor.shape[:], tensor.raw_data)
            for depth, level in enumerate(tensor.lod):
                offsets = np.array(level.offsets[:], np.int64)
                outputs[f"{tensor.name}.lod.{depth}"] = ([len(offsets)], offsets.tobytes())
        return Answer("OK", outputs)


class OpenInference:
    service, unary, stream = oip.SERVICE, "ModelInfer", "ModelStreamInfer"

    def encode(self, target, inputs, attrs):
        request = oip_pb2.ModelInferRequest(model_name=target)
        for name, array in flattened(inputs).items():
            request.inputs.add(name=name, datatype=DATATYPES[array.dtype.name], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        for name, value in attrs.items():
            request.parameters[name].string_param = ",".join(map(str, np.atleast_1d(value)))
        return request.SerializeToString()

    def decode(self, reply):
        return self._answer(oip_pb2.ModelInferResponse.FromString(reply))

    def decode_frame(self, reply):
        message = oip_pb2.ModelStreamInferResponse.FromString(reply)
        if message.error_message:
            return Answer(None, message=message.error_message)
        return self._answer(message.infer_response)

    def _answer(self, response):
        pairs = zip(response.outputs, response.raw_output_contents, strict=True)
        return Answer("OK", {tensor.name: (tensor.shape[:], raw) for tensor, raw in pairs})


class Rest:
    """A request is a path, a body and headers."""

    def encode(self, target, inputs, attrs):
        return f"/v2/models/{target}/infer", *binary_request(inputs, attrs)

    def decode(self, reply):
        if reply.status != 200:
            return Answer(reply.json["code"], message=reply.error)
        return Answer("OK", binary_outputs(reply.body))


class Cases:
    """One protocol's requests. Operators' answers come from running them in this process."""

    def __init__(self, protocol, seed):
        self.protocol = protocol
        self._random = np.random.default_rng(seed)
        sizes = self._random.integers(2, 60, _SHAPES).repeat(_DATA_SETS).tolist()

        self.scaling = {name: [self._scaled(name, size) for size in sizes] for name in PIPELINES}
        self.good = [  # By shape.
            [case for _ in range(_DATA_SETS) for case in self._steady(size)]
            for size in sizes[::_DATA_SETS]
        ]
        self.bad = [case for size in sizes for case in self._refused(size)]
        self.large = [self._run("softmax", {"X": self._floats(n, 1000)}) for n in (70, 160, 400)]
        self.oversized = Case(UNKNOWN, bytes(MAX_MESSAGE_SIZE + 1), "RESOURCE_EXHAUSTED")

        self.fickle = [case for size in sizes for case in self._fickle(size)]
        self.fickle += self.scaling[FICKLE_PIPELINE]
        self.fickle_heavy = [
            self._run("sigmoid", {"X": self._floats(30, 1000)}),
            self._run("sigmoid", {"X": self._floats(300, 1000)}),  # Long to upload.
            self._run(
                "sequence_mask", {"X": Tensor(np.arange(400))}, out_dtype=3
            ),  # Long to download.
            self._suppression("matrix_nms", 1500),  # Long to run.
        ]

    def _steady(self, size):
        yield self._run("softmax", {"X": self._floats(size, 17)})
        yield self._run("sequence_softmax", {"X": self._ragged(size, 1)})
        yield self._run("sequence_pool", {"X": self._ragged(size, 8)}, pooltype="MAX")
        yield self._run("top_k_v2", {"X": self._floats(3, size + 4)}, k=size % 5 + 1)
        yield self._run("crop", {"X": self._floats(size, 9)}, offsets=[1, 2], shape=[size - 1, 4])
        yield self._suppression("multiclass_nms3", size)
        yield self._scaled(STEADY_PIPELINE, size)

    def _fickle(self, size):
        yield self._run("sequence_reverse", {"X": self._ragged(size, 30)})
        yield self._suppression("matrix_nms", size)
        request = self.protocol.encode("sigmoid", {"X": self._floats(size)}, {f"a{size}": 1})
        yield Case("sigmoid", request, "INVALID_ARGUMENT", words=f"a{size}")

    def _refused(self, size):
        inputs, encode = {"X": self._floats(size, 9)}, self.protocol.encode
        beyond = encode("crop", inputs, {"offsets": [1, 0], "shape": [size, 9]})
        yield Case("crop", beyond, "INVALID_ARGUMENT", words=f"({size})")
        nameless = encode(f"absent{size}", inputs, {})
        yield Case(UNKNOWN, nameless, "NOT_FOUND", words=f"absent{size}")
        if isinstance(beyond, bytes):
            yield Case(UNKNOWN, beyond + b"\xff" * size, "INVALID_ARGUMENT", words="not a valid")

    def _suppression(self, target, boxes):
        corners = self._random.random((1, boxes, 2), np.float32)
        inputs = {
            "BBoxes": Tensor(np.concatenate([corners, corners + 0.1], -1)),
            "Scores": Tensor(self._random.random((1, 2, boxes), np.float32)),
        }
        return self._run(target, inputs, score_threshold=0.01, nms_top_k=-1, keep_top_k=-1)

    def _run(self, target, inputs, **attrs):
        outputs = _comparable(lodserve_kernels.run(target, inputs, attrs))
        return Case(target, self.protocol.encode(target, inputs, attrs), outputs=(outputs,))

    def _scaled(self, target, size):
        x = self._floats(size, 2)
        outputs = tuple(_comparable({"Y": Tensor(x.data * factor)}) for factor in FACTORS)
        return Case(target, self.protocol.encode(target, {"X": x}, {}), outputs=outputs)

    def _floats(self, *shape):
        return Tensor(self._random.standard_normal(shape, np.float32))

    def _ragged(self, rows, width):
        cuts = np.unique([0, *self._random.integers(0, rows, 4), rows])
        return Tensor(self._floats(rows, width).data, [cuts])


def install_pipelines(root):
    text = """
        [inputs]
        X = { type = "float32", shape = [-1, 2] }
        [steps.model]
        model = "model.onnx"
        input = "X"
        [outputs]
        Y = "model"
    """
    for name in PIPELINES:
        write_pipeline(root / name, text, model_onnx=scaling_model(FACTORS[0]))


def replace_model(folder, version):
    draft = folder.with_name(".draft")
    draft.write_bytes(scaling_model(FACTORS[version]))
    draft.replace(folder / "model.onnx")


def _comparable(tensors):
    return {name: ([*data.shape], data.tobytes()) for name, data in flattened(tensors).items()}
