import shutil

import grpc
import numpy as np
import pytest

from bench.row import Disagreement
from bench.serving import generators
from lodserve._messages import encode_request
from lodserve_proto.oip.oip_pb2 import ModelInferRequest
from support.raw import RUN
from support.server import Server

STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
X = np.ones((1, 1000), np.float32)


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


def answered(server):
    return server.metric("lodserve_requests_total", target="softmax", code="OK")


@pytest.mark.skipif(not shutil.which("h2load"), reason="needs h2load")
def test_h2load_makes_its_calls_and_takes_no_error_for_an_answer(server):
    good, bad = (encode_request(name, {"X": X}, None, None) for name in ("softmax", "missing"))
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(RUN)(good)
    before = answered(server)
    generators.h2load(server.address, RUN, good, reply, 4, 50)
    assert answered(server) == before + 50
    with pytest.raises(Disagreement, match="0 bytes are not 50 replies"):
        generators.h2load(server.address, RUN, bad, reply, 4, 50)


def test_a_stream_makes_its_calls_and_takes_no_error_for_an_answer(server):
    inputs = [{"name": "X", "datatype": "FP32", "shape": X.shape}]
    good, bad = (
        ModelInferRequest(
            model_name=name, inputs=inputs, raw_input_contents=[X.tobytes()]
        ).SerializeToString()
        for name in ("softmax", "missing")
    )
    with grpc.insecure_channel(server.address) as channel:
        [reply] = channel.stream_stream(STREAM)(iter([good]))
    before = answered(server)
    generators.stream(server.address, STREAM, good, reply, 4, 50)
    assert answered(server) == before + 50
    with pytest.raises(Disagreement, match="reply 0 differs"):
        generators.stream(server.address, STREAM, bad, reply, 4, 50)
