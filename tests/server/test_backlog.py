"""Calls that arrive faster than the event loop takes them."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2_grpc

import lodserve
from lodserve import Client
from lodserve._base import HEALTH_REQUEST, SERVING
from lodserve._messages import encode_request
from lodserve_server.cli.status_watch import _frames
from lodserve_server.settings import MIB, Settings
from lodserve_server.transports.grpc import options
from support.pipelines import write_pipeline
from support.raw import RUN
from support.server import Server, wait_until

BACKLOG = "grpc.server.max_pending_requests_hard_limit"
ONES = {"X": [[1.0, 1.0]]}
PIPELINE = """
inputs.X = { type = "float32", shape = [1] }
steps.f = { python = "steps.py:f", inputs.x = "X" }
outputs.Out = "f"
"""
# PyDLL keeps the GIL, so the event loop stands still until the pipe has a writer.
FREEZE = """
import ctypes, os

def f(x):
    if x.data[0] == 7:
        libc, folder = ctypes.PyDLL(None), os.fsencode(os.path.dirname(__file__))
        libc.mkdir(folder + b"/.frozen", 0o700)
        libc.open(folder + b"/.pipe", os.O_RDONLY)
    return x
"""


@pytest.mark.parametrize("memory", [128 * MIB, 512 * MIB, 1000 * MIB, 64_000 * MIB])
@pytest.mark.parametrize("max_queue", [0, 256, 100_000])
def test_a_full_backlog_fits_in_an_eighth_of_the_memory(monkeypatch, memory, max_queue):
    monkeypatch.setattr(options, "memory_limit", lambda: memory)
    chosen = dict(options.grpc_options(Settings(max_queue=max_queue)))
    backlog = chosen[BACKLOG]
    assert backlog * chosen["grpc.http2.lookahead_bytes"] <= memory / 8
    assert backlog >= (1024 if memory >= 512 * MIB else 256)


def test_calls_past_the_backlog_are_busy_and_the_others_are_answered(tmp_path):
    folder = write_pipeline(tmp_path / "freeze", PIPELINE, steps_py=FREEZE)
    os.mkfifo(folder / ".pipe")
    backlog = dict(options.grpc_options(Settings()))[BACKLOG]
    with (
        ThreadPoolExecutor() as threads,
        Server("--pipelines", tmp_path, "--max-queue", 1024) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retries=0) as client,
    ):
        freezing = threads.submit(client.run, "freeze", {"X": [7.0]})
        wait_until((folder / ".frozen").exists)
        run, request = channel.unary_unary(RUN), encode_request("softmax", ONES, None, None)
        flood = [run.future(request) for _ in range(backlog + 50)]
        wait_until(lambda: sum(call.done() for call in flood) >= 45)

        health = health_pb2_grpc.HealthStub(channel)
        check, watch = health.Check.future(HEALTH_REQUEST), health.Watch(HEALTH_REQUEST)
        with pytest.raises(lodserve.OverloadedError, match="turned the call away"):
            client.run("softmax", ONES)
        with pytest.raises(lodserve.OverloadedError, match="turned the call away"):
            list(client.stream("softmax", [ONES]))
        assert not next(_frames(client, 1))[0]["reachable"]
        (folder / ".pipe").write_bytes(b"")

        freezing.result()
        assert check.result().status == next(watch).status == SERVING
        codes = [call.code().name for call in flood]
        assert set(codes) == {"OK", "CANCELLED"}
        assert codes.count("OK") >= backlog
