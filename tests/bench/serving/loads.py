"""The rows of the serving table: requests, the check of each answer, and interleaved turns."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench import data, detect
from bench.row import OURS, Disagreement
from bench.serving import echo, generators
from bench.serving.servers import CORES, OUR_HTTP, family
from bench.turns import medians, turns, warm_up
from lodserve._messages import decode_reply, encode_request
from lodserve_proto.oip import oip_pb2
from support.raw import RUN

PEERS = ("echo", "Triton", "MLServer")
OUR_RUN = f"{OURS}, Run"
INFER, INFER_STREAM = (f"/{echo.SERVICE}/{name}" for name in ("ModelInfer", "ModelStreamInfer"))
DTYPES = {"FP32": np.float32, "INT64": np.int64, "UINT8": np.uint8}
SMALL, LARGE = (1, 1000), (675, 1000)


@dataclass
class Load:
    name: str
    model: str
    inputs: Callable
    in_flight: int = 1
    path: str = INFER

    def suits(self, side):
        if self.model != "softmax":
            return side in (OURS, "Triton", "Triton, per core")
        return side != OUR_HTTP and (self.path == INFER or side != "MLServer")


def scores(shape):
    return lambda: {"X": data.normal(*shape)}


def photo(size=None):
    return lambda: {"Image": data.jpeg(size=size)}


def frame():
    return {"Image": data.frame()}


LOADS = [
    Load("4 KB, 1 in flight", "softmax", scores(SMALL)),
    Load("4 KB, 16 in flight", "softmax", scores(SMALL), 16),
    Load("2.7 MB, 1 in flight", "softmax", scores(LARGE)),
    Load("stream of 4 KB, 1 in flight", "softmax", scores(SMALL), 1, INFER_STREAM),
    Load("stream of 4 KB, 8 in flight", "softmax", scores(SMALL), 8, INFER_STREAM),
    Load("detect, 600x400, 1 in flight", "throughput", photo()),
    Load("detect, 600x400, 1 in flight, on all cores", "latency", photo()),
    Load(f"detect, 600x400, {2 * CORES} in flight", "throughput", photo(), 2 * CORES),
    Load("detect, 1920x1280, 1 in flight", "throughput", photo((1920, 1280))),
    # Triton decodes and resizes the other JPEGs with Pillow, which is slower.
    Load("detect, 600x400, 1 in flight, Triton with OpenCV", "opencv", photo()),
    Load("detect, 1920x1280, 1 in flight, Triton with OpenCV", "opencv", photo((1920, 1280))),
    Load("detect, raw 1080p frame, 1 in flight", "frame", frame),
    Load("tuned classify, 600x400, 1 in flight", "classify", photo()),
]


def measure(load, servers, rounds, seconds):
    servers = {side: server for side, server in servers.items() if load.suits(side)}
    if load.path == INFER:
        generators.need_h2load()
    if OURS in servers and load.path == INFER:
        servers = {OURS: servers[OURS], OUR_RUN: servers[OURS]} | servers
    return take_turns(load, servers, checked_sides(load, servers), rounds, seconds)


def take_turns(load, servers, sides, rounds, seconds):
    """Each side's median rate and CPU time. A turn has enough calls to last about `seconds`."""
    calls = {side: warm_up(run, load.in_flight, seconds) for side, run in sides.items()}
    rates, cpu = ({side: [] for side in sides} for _ in range(2))
    for side in turns(sides, rounds):
        spent = servers[side].cpu_seconds()
        rates[side].append(calls[side] / sides[side](calls[side]))
        cpu[side].append((servers[side].cpu_seconds() - spent) / calls[side] * 1e6)
    return {"name": load.name, "calls_per_second": medians(rates), "cpu_microseconds": medians(cpu)}


def fastest(result):
    """Each server's rate with the same request bytes. Triton's is that of its best set-up."""
    rates = result["calls_per_second"]
    tritons = [rate for side, rate in rates.items() if family(side) == "Triton"]
    return rates | ({"Triton": max(tritons)} if tritons else {})


def speedups(result):
    rates = fastest(result)
    return {peer: rates[OURS] / rates[peer] for peer in PEERS if {OURS, peer} <= rates.keys()}


def checked_sides(load, servers):
    """For each side, a function that times a number of calls. Raises if an answer is wrong."""
    inputs = load.inputs()
    request = _infer_request(load.model, inputs)
    sides, answers = {}, {}
    for side, server in servers.items():
        path, sent, generator = load.path, request, generators.h2load
        if side == OUR_RUN:
            path, sent = RUN, encode_request(load.model, inputs, None, None)
        if path == INFER_STREAM:
            generator = generators.stream
            with generators.Stream(server.address, path) as stream:
                stream.write(sent)
                reply = stream.read()
        else:
            reply = server.call(path, sent)
        if family(side) != "echo":
            answers[side] = _outputs(side, path, reply)
        elif reply != sent:
            raise Disagreement(f"{side} does not return its request")
        sides[side] = partial(generator, server.address, path, sent, reply, load.in_flight)
    check(load, inputs, answers)
    return sides


def check(load, inputs, answers):
    """`answers` has each side's numeric outputs, by name."""
    for side, answer in answers.items():
        ours = answers.get(OURS, answer)
        if load.model == "softmax":
            check_softmax(side, inputs["X"], answer["Out"])
        elif load.model == "classify":
            _check_best_class(side, ours, answer)
        else:
            detect.compare(f"{load.name}, {side}", ours["Out"], answer["Out"])


def _check_best_class(side, ours, theirs):
    """A tuned model may compute in int8, which moves its scores."""
    (a, b), (p, q) = ([each[key][0, 0] for each in (ours, theirs)] for key in ("Classes", "Scores"))
    if a != b or not abs(p - q) <= 0.05:
        raise Disagreement(f"{side} gives class {b} at {q}, and we give {a} at {p}")


def check_softmax(side, x, answer):
    powers = np.exp(x.astype(float))
    expected = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(answer, expected, rtol=1e-4, err_msg=side)


def _infer_request(model, inputs):
    request = oip_pb2.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        if isinstance(value, bytes):
            request.inputs.add(name=name, datatype="BYTES", shape=[1])
            request.raw_input_contents.append(struct.pack("<I", len(value)) + value)
        else:
            datatype = next(key for key, dtype in DTYPES.items() if dtype == value.dtype)
            request.inputs.add(name=name, datatype=datatype, shape=value.shape)
            request.raw_input_contents.append(value.tobytes())
    return request.SerializeToString()


def _outputs(side, path, reply):
    if path == RUN:
        return {name: tensor.data for name, tensor in decode_reply(reply).items()}
    if path == INFER_STREAM:
        response = oip_pb2.ModelStreamInferResponse.FromString(reply).infer_response
    else:
        response = oip_pb2.ModelInferResponse.FromString(reply)
    outputs = {
        output.name: np.frombuffer(raw, DTYPES[output.datatype]).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
        if raw and output.datatype in DTYPES
    }
    if not outputs:
        raise Disagreement(f"{side} gives no output: {reply[:200]}")
    return outputs
