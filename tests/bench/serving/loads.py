"""The rows of the serving table: requests, the check of each answer, and interleaved turns."""

import random
import statistics
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench import data, detect
from bench.row import OURS, Disagreement
from bench.serving import echo, generators
from bench.serving.servers import CORES, OUR_HTTP, family
from lodserve._messages import decode_reply, encode_request
from lodserve_proto.oip import oip_pb2
from support.raw import RUN

OUR_RUN = f"{OURS}, Run"
INFER, INFER_STREAM = (f"/{echo.SERVICE}/{name}" for name in ("ModelInfer", "ModelStreamInfer"))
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
    return lambda: {"Image": detect.enlarged(Path(data.FOLDER, "coffee.jpg").read_bytes(), size)}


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
]


def measure(load, servers, rounds, seconds):
    servers = {side: server for side, server in servers.items() if load.suits(side)}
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
            answers[side] = _output(side, path, reply)
        elif reply != sent:
            raise Disagreement(f"{side} does not return its request")
        sides[side] = partial(generator, server.address, path, sent, reply, load.in_flight)
    for side, answer in answers.items():
        if "X" in inputs:
            check_softmax(side, inputs["X"], answer)
        else:
            detect.compare(f"{load.name}, {side}", answers.get(OURS, answer), answer)
    return sides


def check_softmax(side, x, answer):
    powers = np.exp(x.astype(float))
    expected = powers / powers.sum(-1, keepdims=True)
    np.testing.assert_allclose(answer, expected, rtol=1e-4, err_msg=side)


def warm_up(run, in_flight, seconds):
    """Gives the number of calls that take about `seconds`."""
    calls = 2 * in_flight
    while (taken := run(calls)) < seconds / 5:
        calls *= 3
    return max(round(calls * seconds / taken), 3 * in_flight)


def turns(sides, rounds):
    shuffled = random.Random(0).sample
    return [side for _ in range(rounds) for side in shuffled(list(sides), len(sides))]


def medians(figures):
    return {key: statistics.median(values) for key, values in figures.items()}


def _infer_request(model, inputs):
    request = oip_pb2.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        if isinstance(value, bytes):
            request.inputs.add(name=name, datatype="BYTES", shape=[1])
            request.raw_input_contents.append(struct.pack("<I", len(value)) + value)
        else:
            request.inputs.add(name=name, datatype="FP32", shape=value.shape)
            request.raw_input_contents.append(value.tobytes())
    return request.SerializeToString()


def _output(side, path, reply):
    if path == RUN:
        return decode_reply(reply)["Out"].data
    if path == INFER_STREAM:
        response = oip_pb2.ModelStreamInferResponse.FromString(reply).infer_response
    else:
        response = oip_pb2.ModelInferResponse.FromString(reply)
    for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.name == "Out" and raw:
            return np.frombuffer(raw, np.float32).reshape(output.shape)
    raise Disagreement(f"{side} gives no output: {reply[:200]}")
