"""The rows of the HTTP table: REST beside MLServer's, and `detect` beside our own gRPC."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench import detect
from bench.row import OURS
from bench.serving import generators, loads
from bench.serving.servers import OUR_HTTP
from lodserve._messages import decode_reply, encode_request
from support.raw import RUN
from support.rest import JSON_LENGTH, binary_request, json_request

GRPC = f"{OURS}, gRPC"
BINARY = f"{OURS}, binary"
_INFER = "/v2/models/softmax/infer"


@dataclass
class HttpLoad:
    name: str
    model: str
    checked_sides: Callable  # Gives each side's server, and a function that times its calls.
    in_flight: int = 1

    def suits(self, side):
        return side == OUR_HTTP or (side == "MLServer" and self.model == "softmax")


def _softmax_sides(load, servers):
    """MLServer has no binary form, so both of our forms are set against its JSON."""
    inputs = loads.scores(loads.SMALL)()
    forms = {side: (server, json_request) for side, server in servers.items()}
    if OUR_HTTP in servers:
        forms[BINARY] = servers[OUR_HTTP], binary_request
    for side, (server, encode) in forms.items():
        request = (_INFER, *encode(inputs, {}))
        headers, reply = server.post(*request)
        end = int(headers.get(JSON_LENGTH, len(reply)))
        [output] = json.loads(reply[:end])["outputs"]
        values = np.frombuffer(reply[end:], np.float32) if side == BINARY else output["data"]
        loads.check_softmax(side, inputs["X"], np.reshape(values, output["shape"]))
        yield side, server, partial(generators.posts, server.http_url, *request, load.in_flight)


def _detect_sides(load, servers):
    for side, server in servers.items():
        inputs = loads.photo()()
        message = encode_request(load.model, inputs, None, None)
        reply = server.call(RUN, message)
        request = f"/v1/run/{load.model}", inputs["Image"], {}
        rows = np.float32(json.loads(server.post(*request)[1])["outputs"]["Out"]["data"])
        detect.compare(load.name, decode_reply(reply)["Out"].data, rows)
        yield side, server, partial(generators.posts, server.http_url, *request, load.in_flight)
        grpc = partial(generators.h2load, server.address, RUN, message, reply, load.in_flight)
        yield GRPC, server, grpc


LOADS = [
    HttpLoad("HTTP, 4 KB, 1 in flight", "softmax", _softmax_sides),
    HttpLoad("HTTP, 4 KB, 16 in flight", "softmax", _softmax_sides, 16),
    HttpLoad("HTTP, detect, 600x400, 1 in flight", "throughput", _detect_sides),
]


def measure(load, servers, rounds, seconds):
    generators.need_h2load()
    servers = {side: server for side, server in servers.items() if load.suits(side)}
    sides = {}
    for side, server, run in list(load.checked_sides(load, servers)):
        servers[side], sides[side] = server, run
    result = loads.take_turns(load, servers, sides, rounds, seconds)
    rates = result["calls_per_second"]
    pairs = {
        "JSON / MLServer": (OUR_HTTP, "MLServer"),
        "binary / MLServer": (BINARY, "MLServer"),
        "HTTP / gRPC": (OUR_HTTP, GRPC),
    }
    speedup = {key: rates[a] / rates[b] for key, (a, b) in pairs.items() if {a, b} <= rates.keys()}
    return result | {"speedup": speedup}
